"""PyTorch models, which need the `torch` extra."""

import collections
import copy
import dataclasses
import json
import os
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from PIL import Image

import wscat_jax
from launch import main
from tests.support import ROOT, normal, read_results
from wscat_jax import attacks, models
from wscat_jax.external import loading
from wscat_jax.models import torch_modes
from wscat_jax.models.source import parse
from wscat_jax.runtime.batching import Batcher
from wscat_jax.utils import pixels
from wscat_jax.utils.errors import UserError

torch = pytest.importorskip("torch")

IMAGES = np.random.default_rng(0).random((12, 6, 4, 3), np.float32)
LABELS = np.arange(12) % 3


@pytest.fixture
def module():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(32, 3)
    return nn.Sequential(*layers)


def test_logits_and_gradients_are_pytorchs_and_a_gradient_takes_one_pass(module):
    model, cotangent, passes = models.from_torch(module), normal(0, 12, 3), []
    inputs = torch.tensor(IMAGES, requires_grad=True)
    expected = module.eval()(inputs.permute(0, 3, 1, 2).contiguous())
    expected.backward(torch.tensor(cotangent))
    np.testing.assert_array_equal(jax.jit(model)(IMAGES), expected.detach())
    jax.vjp(model, 1 - IMAGES)  # The first gradient is tried once more.
    module.register_forward_hook(lambda *args: passes.append(1))
    grad = jax.jit(jax.grad(lambda x: (cotangent * model(x) + 0 * x.sum()).sum()))(IMAGES)
    np.testing.assert_allclose(grad, inputs.grad, atol=1e-6)
    assert len(passes) == 1
    _, backward = jax.vjp(model, IMAGES)
    jax.vjp(model, 1 - IMAGES)  # Another pass in between.
    np.testing.assert_allclose(backward(cotangent)[0], inputs.grad, atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_the_attacks_break_it(module, wrap):
    model = wrap(models.from_torch(module))
    labels = np.argmax(model(IMAGES), axis=-1)
    for attack in (attacks.pgd, attacks.apgd_ce):
        points = attack(jax.random.key(0), model, IMAGES, labels, epsilon=0.3)
        assert not np.any(model(points).argmax(axis=-1) == labels)


def test_its_identity_has_its_weights(module):
    def identity():
        model, labels = models.from_torch(module), np.zeros(12, int)
        return wscat_jax.evaluate(model, IMAGES, labels, epsilon=0.1, attacks="").identity

    before = identity()
    assert identity() == before
    module[0].weight.data[0, 0, 0, 0] += 1e-6
    assert identity() != before


def measure(module, labels=LABELS, **options):
    model = models.from_torch(module)
    return wscat_jax.evaluate(model, IMAGES, labels, epsilon=0.01, attacks="fgsm", **options)


class Wrapped(torch.nn.Module):
    def __init__(self, module, forward):
        super().__init__()
        self.module, self.function = module, forward

    def forward(self, images):
        return self.function(self.module, images)


def test_a_module_in_training_is_measured_in_inference_mode_and_left_as_it_was(module):
    expected, before = measure(module.eval()).identity, copy.deepcopy(module.state_dict())
    module.train()[2].eval()
    assert measure(module).identity == expected
    assert [layer.training for layer in module] == [True, True, False, True, True]
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())


@pytest.mark.parametrize(
    "forward",
    [
        lambda module, x: {"logits": module(x), "loss": x.sum()},
        lambda module, x: (x.flatten(1), module(x), x),
        lambda module, x: module(x).squeeze().softmax(dim=1),
        lambda module, x: module(x)[:, :, None, None],
    ],
)
def test_a_module_of_an_unusual_form_is_measured_exactly(forward, module):
    # A guess of the logits is refused at chance, so the module must be right, and on all classes.
    module[4].bias.data -= torch.tensor(np.mean(models.from_torch(module)(IMAGES).tolist(), axis=0))
    labels = np.argmax(models.from_torch(module)(IMAGES).tolist(), axis=-1)
    plain = measure(module, labels)
    unusual = measure(Wrapped(module, forward), labels, batch_size=1)
    np.testing.assert_array_equal(unusual.outcomes["fgsm"], plain.outcomes["fgsm"])
    assert unusual.by_confidence["confidence"] == pytest.approx(plain.by_confidence["confidence"])


def exported(module, size, batch=None):
    dynamic_shapes = None if batch is None else ({0: batch},)
    example = torch.zeros(size, 3, 6, 4)
    return torch.export.export(module, (example,), dynamic_shapes=dynamic_shapes).module()


def frozen(module):
    return torch.jit.freeze(torch.jit.script(module))


class Sparse(torch.nn.Module):
    """Multiplies the logits by the identity, which it keeps as a sparse buffer."""

    def __init__(self, module, layout=torch.sparse_coo):
        super().__init__()
        self.module = module
        self.register_buffer("matrix", torch.eye(3).to_sparse(layout=layout))

    def forward(self, images):
        return (self.matrix @ self.module(images).T).T


PACKAGED = {
    "exported for one image": lambda module: exported(module, 1),
    "exported for five images": lambda module: exported(module, 5),
    "exported for any batch": lambda module: exported(module, 2, torch.export.Dim.AUTO),
    "exported for a range": lambda module: exported(module, 4, torch.export.Dim("b", min=3, max=5)),
    "exported, before dropout": lambda m: torch.nn.Sequential(exported(m, 2), torch.nn.Dropout()),
    "scripted": torch.jit.script,
    "frozen": frozen,
    "frozen in float64": lambda module: frozen(module.double()),
    "traced and frozen": lambda m: torch.jit.freeze(torch.jit.trace(m, torch.zeros(2, 3, 6, 4))),
    "frozen, before dropout": lambda m: torch.nn.Sequential(frozen(m), torch.nn.Dropout()),
    "sparse": Sparse,
    "sparse by rows": lambda module: Sparse(module, torch.sparse_csr),
}


@pytest.mark.filterwarnings("ignore:.*(torch.jit|Sparse CSR)")
@pytest.mark.parametrize("kind", PACKAGED)
def test_a_packaged_module_is_measured_as_the_plain_one_and_known_by_its_weights(kind, module):
    def package():
        return PACKAGED[kind](copy.deepcopy(module).eval())

    def gradient(model):
        return jax.vjp(model, IMAGES)[1](normal(0, 12, 3))[0]

    packaged = package()
    plain, model = models.from_torch(module), models.from_torch(packaged)
    for size in (1, 12):
        np.testing.assert_allclose(model(IMAGES[:size]), plain(IMAGES[:size]), atol=1e-5)
    np.testing.assert_allclose(gradient(model), gradient(plain), atol=1e-5)
    assert measure(packaged).accuracy == measure(module).accuracy
    assert model.runner.run(model.runner.saved_bytes, False, IMAGES) > 0
    np.testing.assert_array_equal(models.from_torch(package()).digest, model.digest)
    module[4].weight.data[0, 0] += 1e-6
    assert np.any(models.from_torch(package()).digest != model.digest)


def test_the_digest_sees_the_values_and_the_places_of_a_sparse_buffer(module):
    sparse, digests = Sparse(module), set()
    for matrix in (torch.eye(3), 2 * torch.eye(3), torch.eye(3).flip(0)):
        sparse.matrix = matrix.to_sparse()
        digests.add(models.from_torch(sparse).digest.tobytes())
    assert len(digests) == 3


Pair = collections.namedtuple("Pair", "scores confidence")
Record = dataclasses.make_dataclass("Record", ["scores", "confidence"])


@pytest.mark.parametrize(
    ("pack", "expected"),
    [
        (lambda a, b: (a, b), ((12, 3), (12,))),
        (Pair, Pair((12, 3), (12,))),
        (Record, {"scores": (12, 3), "confidence": (12,)}),
        (lambda a, b: [collections.UserDict(z=a), b[:, None]], [{"z": (12, 3)}, (12, 1)]),
        (lambda a, b: {"logits": a, "early": -a}, (12, 3)),
    ],
)
def test_the_output_keeps_its_structure_its_names_and_its_ranks(pack, expected, module):
    wrapped = Wrapped(module, lambda module, x: pack(module(x), module(x).amax(dim=1)))
    output = models.from_torch(wrapped)(IMAGES)
    shapes = jax.tree.map(np.shape, output)
    assert (type(shapes), shapes) == (type(expected), expected)
    (logits,) = (leaf for leaf in jax.tree.leaves(output) if leaf.shape == (12, 3))
    np.testing.assert_array_equal(logits, models.from_torch(module)(IMAGES))


def in_place(module, images):
    return module(images).exp().mul_(2)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (torch.no_grad()(lambda module, x: module(x)), "no gradient at 12 of 12"),
        (lambda module, x: torch.dropout(module(x), 0.5, True), "is random"),
        (lambda module, x: module(x - x.mean(dim=0)), "other images of its batch"),
        (in_place, "^The module's gradient fails: .*inplace operation"),
    ],
)
def test_a_module_that_cannot_be_attacked_is_refused(forward, cause, module):
    with pytest.raises(UserError, match=cause):
        measure(Wrapped(module, forward))


@pytest.mark.parametrize("kind", ["grey", "bgr"])
def test_a_processor_of_one_channel_or_of_swapped_ones_is_followed(kind, tmp_path):
    transformers, channels = pytest.importorskip("transformers"), 1 if kind == "grey" else 3
    config = transformers.ResNetConfig(
        num_channels=channels, embedding_size=4, hidden_sizes=[8], depths=[1]
    )
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.MobileViTImageProcessor(size=8, crop_size=8)
    if kind == "grey":
        processor = transformers.ViTImageProcessor(size=8, image_mean=[0.3], image_std=[0.2])
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    image = np.random.default_rng(0).integers(0, 256, (8, 8, channels), np.uint8)
    loaded = loading.load(parse(str(tmp_path)))
    np.testing.assert_array_equal(loaded.resizing.apply(image), image)
    logits = model(**processor(pixels.to_pil(image), return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(loaded.logits_fn(image[None] / 255), logits, atol=1e-5)


def test_a_timm_module_of_one_channel_gets_the_mean_of_its_normalisation(monkeypatch):
    module = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 8), torch.nn.Flatten())
    module.pretrained_cfg = {"input_size": (3, 8, 8), "mean": (0.1, 0.2, 0.6), "std": (1, 2, 3)}
    monkeypatch.setattr(loading.plugins, "load", lambda *args: lambda: module)
    loaded = loading.load(parse("timm:model"))
    assert (loaded.resizing.channels, loaded.normalisation) == (1, (pytest.approx((0.3,)), (2,)))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"problem_type": "multi_label_classification"}, "is a multi-label model"),
        ({"architecture": "resnet18", "pretrained_cfg": {}}, "pip install timm"),
    ],
)
def test_a_published_model_that_cannot_be_used_says_why(config, cause, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=cause):
        loading.load(parse(str(tmp_path)))


@pytest.fixture
def hugging_face(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ResNetConfig(**sizes, id2label={0: "zebra", 1: "ant", 2: "moth"})
    model = transformers.ResNetForImageClassification(config).eval()
    torch.nn.init.normal_(model.classifier[1].weight)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model", model, processor


def test_a_hugging_face_model_gets_its_own_preprocessing_and_classes(hugging_face, tmp_path):
    folder, model, processor = hugging_face
    rng, answers = np.random.default_rng(0), []
    for number in range(30):
        pixels = rng.random((20 + number, 31, 3)) * rng.random(3) * 255
        image, name = Image.fromarray(pixels.astype(np.uint8)), ("ant", "moth", "zebra")[number % 3]
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "images" / name / f"{number}.png")
        logits = model(**processor(image, return_tensors="pt")).logits.detach()
        answers.append(model.config.id2label[int(logits.argmax())] == name)
    loaded = loading.load(parse(str(folder)))
    resized = loaded.resizing.apply(np.asarray(image))
    np.testing.assert_allclose(loaded.logits_fn(resized[None] / 255), logits, atol=1e-5)
    flags = [f"--config.data.path={tmp_path / 'images'}", "--config.eval.attacks=fgsm"]
    printed = main.run(["evaluate", f"--model={folder}", f"--workdir={tmp_path / 'run'}", *flags])
    assert read_results(tmp_path / "run")["accuracy"]["natural"] == 100 * sum(answers) / 30
    assert "crop_pct 0.8" in printed
    assert "ant is 1, moth is 2, zebra is 0" in printed


def test_a_folder_without_a_head_or_a_processor_or_with_code_is_refused(hugging_face, tmp_path):
    folder, model, _ = hugging_face
    model.resnet.save_pretrained(folder)
    with pytest.raises(UserError, match="no weights for classifier"):
        loading.load(parse(str(folder)))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    kinds = '"AutoConfig": "own.C", "AutoModelForImageClassification": "own.M"'
    (folder / "config.json").write_text(f'{{"model_type": "own", "auto_map": {{{kinds}}}}}')
    with pytest.raises(UserError, match="No code in a folder is run"):
        loading.load(parse(str(folder)))
    assert not (tmp_path / "ran").exists()
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="image processor"):
        loading.load(parse(str(folder)))


def test_only_a_gpus_attack_steps_may_round_to_tf32(module):
    allowed, cudnn = [], torch.backends.cudnn
    model = models.from_torch(module)
    jax.vjp(model, 1 - IMAGES)
    module.register_forward_hook(lambda *args: allowed.append(cudnn.allow_tf32))
    for precision in (None, "float32", "tensorfloat32"):
        with jax.default_matmul_precision(precision):
            jax.block_until_ready(jax.jit(jax.grad(lambda x: model(x).sum()))(IMAGES))
    assert allowed == [False, False, True]
    assert (cudnn.allow_tf32, cudnn.conv.fp32_precision) == (True, "tf32")


def precision_switches():
    """What each of PyTorch's switches says, or None for one whose getter raises."""
    backends = torch.backends
    kernels = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    values = [switch.fp32_precision for switch in (*kernels, backends, backends.cudnn)]
    for getter in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            values.append(getter())
        except RuntimeError:
            values.append(None)
    return values


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_a_call_runs_in_float32_and_leaves_the_users_precision_as_it_was(choose, module):
    inside, before = [], precision_switches()
    module.register_forward_hook(lambda *args: inside.append(precision_switches()))
    with torch_modes.full_precision():  # Undoes the choice, for the other tests.
        choose()
        chosen = precision_switches()
        models.from_torch(module)(IMAGES)
        assert precision_switches() == chosen
    assert precision_switches() == before
    assert set(inside[-1]) <= {"none", "ieee", "highest", False}


def test_it_runs_under_vmap_and_on_several_devices(module):
    model = models.from_torch(module)
    for mapped in (jax.vmap(model), jax.pmap(model)):
        logits = mapped(IMAGES.reshape(4, 3, *IMAGES.shape[1:]))
        np.testing.assert_allclose(logits.reshape(12, 3), model(IMAGES), atol=1e-6)


def test_its_batch_on_a_gpu_follows_the_free_memory(module, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (10**6, 10**9))
    # An image and its normalised copy have 288 bytes each, and two feature maps have 128 each.
    size = models.from_torch(module).max_batch_size(IMAGES.shape[1:])
    assert size == pytest.approx(10**6 / 2 / (2 * 288 + 2 * 128), rel=0.1)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2 GiB.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true",
        "input tensor must fit into 32-bit index math",
    ],
)
def test_batches_halve_until_pytorch_has_the_memory(message, module):
    def refuse(module, inputs):
        if len(inputs[0]) > 4:
            raise RuntimeError(message)

    model = models.from_torch(module)
    expected = model(IMAGES)
    module.register_forward_pre_hook(refuse)
    batcher = Batcher(model, IMAGES.shape[1:], 16)
    np.testing.assert_allclose(batcher.map(lambda f, x: f(x), IMAGES), expected, atol=1e-6)
    assert batcher.capacity == 4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins a process to a core")
@pytest.mark.parametrize("num_devices", [1, 2])
def test_it_does_not_hang_on_one_core(num_devices):
    script = textwrap.dedent("""
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np, torch
        from wscat_jax import attacks, models
        module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 3))
        model, images = models.from_torch(module), np.full((100, 32, 32, 3), 0.5, np.float32)
        labels = np.argmax(model(images), axis=-1)
        for attack in (attacks.pgd, attacks.apgd_ce):
            jax.block_until_ready(attack(jax.random.key(0), model, images, labels, epsilon=1e-5))
    """)
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(num_devices)}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, check=True, timeout=300)

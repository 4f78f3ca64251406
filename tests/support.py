"""Small data and models that several test files use."""

import dataclasses
import functools
import json
import os
import zlib
from pathlib import Path

import jax
import numpy as np
from jax.tree_util import Partial
from PIL import Image
from safetensors.numpy import load_file, save_file

from wscat_jax import methods
from wscat_jax.attacks.registry import Attack
from wscat_jax.attacks.threat import Threat
from wscat_jax.data import sources
from wscat_jax.models import state_dict
from wscat_jax.models.architectures import MODELS
from wscat_jax.models.classifier import variable_shapes
from wscat_jax.models.vit import Vit, VitConfig
from wscat_jax.objectives import init_heads
from wscat_jax.results import Identity, ModelFingerprint, Results, RunInfo, Scores
from wscat_jax.settings import DataSettings
from wscat_jax.training import history
from wscat_jax.training.input_pipeline import Sampler
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests/reference"
SETTINGS = methods.Settings(epsilon=0.05, attack_steps=2)
TINY = [
    "--config=digits:wscat",
    "--config.model=tiny-silu",
    "--config.epsilon=0.05",
    "--config.data.num_labeled=80",
    "--config.data.crop_padding=1",
    "--config.teacher.epochs=3",
    "--config.train.epochs=3",
    "--config.train.batch_size=32",
    "--config.train.attack_steps=1",
    "--config.eval.attacks=pgd,cw",
    "--config.eval.batch_size=32",
    "--config.eval.num_report_images=16",
]

# The run on folders has every option on, and class names that are awkward to print.
FOLDER_CLASSES = ("=1+1", "<b>dark, é")
FOLDER_FLAGS = [
    "--config.model=wrn-10-1-silu",
    "--config.data.device_gib=0",
    "--config.teacher.epochs=3",
    "--config.teacher.threshold=0.6",
    "--config.train.epochs=3",
    "--config.train.attack_steps=1",
    "--config.train.soft_labels=true",
    "--config.train.relabel_rate=0.5",
    "--config.train.relabel_threshold=0.5",
    "--config.train.validate_every=2",
    "--config.eval.attacks=pgd",
    "--config.eval.batch_size=16",
    "--config.eval.num_report_images=16",
]


def tiny(layers, x):
    """For 8×8 images, and quick to compile, where the network is not the subject."""
    x = layers.activate(layers.norm("bn1", layers.conv("conv1", x, 24, stride=2)))
    return layers.norm("bn2", layers.conv("conv2", x.reshape(len(x), 1, 1, -1), 32, size=1))


MODELS["tiny"] = tiny


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def digits_arrays(channels=1):
    train, test, *_ = sources.load(DataSettings(name="digits"))
    return {
        "x_train": train.images[:256].repeat(channels, axis=3),
        "y_train": train.labels[:256],
        "x_test": test.images[:101].repeat(channels, axis=3),
        "y_test": test.labels[:101],
    }


def write_folders(root, counts, low=0, high=256):
    """Fills each folder with so many grey 8×8 images of noise."""
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        for number, pixels in enumerate(rng.integers(low, high, (count, 8, 8), np.uint8)):
            Image.fromarray(pixels).save(root / name / f"{number:04}.png")
    return root


def load_folder(root, **keys):
    return sources.load(DataSettings(path=str(root), **keys))


def write_encoder(folder, prefix="", **options):
    """A tiny DINOv2 or ViT with random weights, in the files and layouts of a real one."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    config = VitConfig(**sizes | {"intermediate_size": 32} | options)
    shapes = variable_shapes(Vit("", 0, (0,) * 3, (1,) * 3, config))
    variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
    tensors = {}
    for seed, (name, zeros) in enumerate(state_dict.to_state_dict(variables).items()):
        fan_in = zeros[0].size if name.endswith("weight") else 1
        tensors[prefix + name] = normal(seed, *zeros.shape) / np.float32(fan_in**0.5)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
    return folder


def signal_at(monkeypatch, number, step):
    """Sends this process a signal when the rows of `step` are drawn."""

    def rows(self, at, rows=Sampler.rows):
        if at + 1 == step:
            os.kill(os.getpid(), number)
        return rows(self, at)

    monkeypatch.setattr(Sampler, "rows", rows)


def read_results(workdir):
    return json.loads((workdir / "results.json").read_text())


def read_settings(workdir):
    return open_run(Workdir(workdir)).config.settings


def epochs(workdir):
    return [epoch | {"seconds": None} for epoch in history.read(workdir / "metrics.jsonl")]


def assert_same_run(workdir, other):
    assert_trees_equal(*(load_file(run / "model.safetensors") for run in (workdir, other)))
    assert epochs(workdir) == epochs(other)
    assert read_results(workdir)["accuracy"] == read_results(other)["accuracy"]


def make_results(accuracy, num_images=700, epsilon=8 / 255, run=None, **fields):
    """Results with these accuracies, each within 3 points. `run` changes fields of its RunInfo."""
    info = {"method": "wscat", "model": "wrn-28-10", "dataset": "cifar10", "device": "cpu"}
    info |= {"num_labeled": 4000, "num_unlabeled": 46_000, "uses_unlabeled": True}
    info |= {"adversarial_training": True, "train_seconds": 1}
    return Results(
        **make_scores(accuracy, num_images).to_dict(),
        identity=Identity(ModelFingerprint(str(accuracy)), "images", Threat(epsilon)),
        run=RunInfo(**info | (run or {})),
        **{"seed": 1} | fields,
    )


def make_scores(accuracy, num_images):
    return Scores(
        accuracy=accuracy,
        interval={name: [value - 3, value + 3] for name, value in accuracy.items()},
        num_images=num_images
        if isinstance(num_images, dict)
        else dict.fromkeys(accuracy, num_images),
    )


def _linear(weights, bias, images):
    return images.reshape(len(images), -1) @ weights + bias


def linear_problem(num_classes=4, shape=(4, 6, 1), size=24, seed=0):
    """A linear model, images that touch 0 and 1, and the model's own labels for them."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(np.prod(shape), num_classes)).astype(np.float32)
    model = Partial(_linear, weights, -0.5 * weights.sum(axis=0))
    images = rng.uniform(-0.1, 1.1, (size, *shape)).clip(0, 1).astype(np.float32)
    return model, images, model(images).argmax(axis=-1)


class LinearCase:
    """A loss on a linear network, which compiles at once and notes its forward passes."""

    def __init__(self, labels=(0, 1, 2, 0, 1, 2)):
        rng, self.given_statistics = np.random.default_rng(0), []
        self.weights, self.average = rng.normal(size=(2, 4, 3)).astype(np.float32)
        images = rng.uniform(size=(6, 2, 2, 1)).astype(np.float32)
        self.batch = methods.Batch(images, np.array(labels), jax.random.split(jax.random.key(0), 6))

    def forward(self, weights, images, statistics=None):
        self.given_statistics.append(statistics is not None)
        features = images.reshape(-1, 4)
        return methods.Pass(features @ weights, features, images.mean())

    def outcome(self, method, weights=None, **settings):
        model = self.weights if weights is None else weights
        params = {"model": model, "heads": init_heads(jax.random.key(0), 4)}
        context = methods.Context(self.forward, self.average, 0.15, None)
        changed = dataclasses.replace(SETTINGS, **settings)
        loss = functools.partial(methods.METHODS[method].loss, changed, context)
        return jax.jit(loss)(params, self.batch)


def attack_that(breaks):
    """An attack that breaks the images whose row `breaks` says so."""
    return Attack(run=lambda batcher, batch, on_progress: (None, ~breaks(batch.seeds[:, 1])))


def truly_robust(model, images, labels, epsilon):
    """The closed form: against each class, the worst point is a corner of the box."""
    weights, _ = model.args
    robust = np.ones(len(labels), bool)
    for rival in range(weights.shape[1]):
        direction = np.sign(weights[:, [rival]] - weights[:, labels]).T.reshape(images.shape)
        robust &= model(np.clip(images + epsilon * direction, 0, 1)).argmax(axis=-1) == labels
    return robust


def assert_in_box(points, images, epsilon):
    points = np.asarray(points)
    assert points.shape == images.shape
    assert np.abs(points - images).max() <= epsilon + 1e-6
    assert 0 <= points.min() <= points.max() <= 1


def relative_error(actual, expected):
    return np.linalg.norm(np.ravel(actual - expected)) / np.linalg.norm(np.ravel(expected))


def assert_trees_equal(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)


def assert_onnx_matches(content, model):
    import onnxruntime

    session = onnxruntime.InferenceSession(content)
    points = np.random.default_rng(0).random((5, *model.image_shape), np.float32)
    expected = jax.jit(model)(points)
    for size in (1, 5):
        (logits,) = session.run(["logits"], {"images": points[:size]})
        np.testing.assert_allclose(logits, expected[:size], atol=1e-4, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list(
        model.class_names
    )

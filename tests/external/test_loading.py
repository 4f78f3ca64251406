"""What a published model says about its images and its classes is read as its own library does."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support import write_encoder
from wscat_jax.external import loading
from wscat_jax.models import hub, pretrained, processor, resizing
from wscat_jax.models.source import parse
from wscat_jax.utils.errors import UserError

IMAGE = np.random.default_rng(0).integers(0, 256, (20, 33, 3), np.uint8)


def resized(size, method):
    return np.asarray(Image.fromarray(IMAGE).resize(size, Image.Resampling[method]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bilinear-10,crop-8", resized((16, 10), "BILINEAR")[1:9, 4:12]),
        (" Bicubic-7x9 ", resized((9, 7), "BICUBIC")),
        ("crop-23x30", np.pad(IMAGE[:, 2:32], ((1, 2), (0, 0), (0, 0)))),
    ],
)
def test_a_stated_resizing_gives_torchvisions_pixels(text, expected):
    np.testing.assert_array_equal(resizing.parse(text, 3).apply(IMAGE), expected)


@pytest.mark.parametrize("text", ["256", "crop-0", "cubic-8", "bilinear-99999", "crop-8,"])
def test_a_resizing_that_cannot_be_read_is_refused(text):
    with pytest.raises(UserError, match="such as bilinear-256,crop-224"):
        resizing.parse(text, 3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rescale": False, "image_mean": [127.5] * 3, "image_std": [127.5] * 3},
        {"rescale_factor": 1 / 127.5, "image_mean": [1, 0.9, 0.8], "image_std": [1, 2, 3]},
        {"do_normalize": False},
        {"do_normalize": False, "do_rescale": False},
    ],
)
def test_an_encoder_is_normalised_as_its_processor_does_it(options, tmp_path):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.ViTImageProcessor(size=8, **options)
    write_encoder(tmp_path, model_type="vit")
    (tmp_path / hub.PREPROCESSOR).write_text(theirs.to_json_string())
    network = pretrained.read_network(parse(str(tmp_path)))
    expected = theirs(IMAGE[:8, :8], return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    ours = (IMAGE[:8, :8] / 255 - network.mean) / network.std
    np.testing.assert_allclose(ours, expected, atol=1e-4)
    np.testing.assert_allclose(
        processor.measure(theirs, 3).normalisation, [network.mean, network.std], atol=1e-6
    )


@pytest.mark.parametrize("id2label", [None, {str(n): f"LABEL_{n}" for n in range(3)}])
def test_class_names_may_stand_in_label2id_alone(id2label, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=8).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / hub.CONFIG).read_text())
    del stored["id2label"]
    stored["label2id"] = {"ant": 1, "moth": "2", "zebra": 0}
    stored |= {"id2label": id2label} if id2label else {}
    (tmp_path / hub.CONFIG).write_text(json.dumps(stored))
    model = loading.load(parse(str(tmp_path)))
    assert list(model.class_names) == ["zebra", "ant", "moth"]
    assert model.declared == {"classes", "size", "normalisation"}

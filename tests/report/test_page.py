import base64
import dataclasses
import html
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from tests.support import read_results
from wscat_jax.report import plots
from wscat_jax.report.page import render
from wscat_jax.results import ReportImages
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir


def test_the_page_is_self_contained_and_complete(unbroken):
    page = (unbroken / "report.html").read_text()
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "<h1>How accurate is tiny-silu under attack?</h1>" in page
    assert page.count('class="chart"') == 7
    assert page.count("data:image/png") == 24
    assert f"{read_results(unbroken)['accuracy']['pgd']:.2f}" in page


@pytest.mark.parametrize("num_features", [1, 8])
def test_class_names_stay_text_on_the_page(unbroken, num_features):
    names = ["<script>alert(1)</script>", r"$\oops$", "_hidden", "bell\x07\0", *"456789"]
    rng = np.random.default_rng(0)
    shown = ReportImages(
        labels=np.arange(10),
        images=rng.random((2, 10, 4, 6, 3)),
        logits=rng.random((2, 10, 10)),
        features=np.zeros((2, 10, num_features)),
        names=names,
        confusion=np.eye(10, dtype=int),
        robust=np.ones((7, 10), bool),
    )
    results = open_run(Workdir(unbroken)).results()
    page = render(dataclasses.replace(results, class_names=names, report_images=shown))
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    legend = base64.b64decode(re.findall(r"svg\+xml;base64,([^\"]*)", page)[-1]).decode()
    assert all(name in legend for name in [*names[1:3], r"bell\x07\x00"])
    assert "\x07" not in page
    for chart in re.findall(r"svg\+xml;base64,([^\"]*)", page):
        assert ElementTree.fromstring(base64.b64decode(chart)).tag.endswith("svg")


@pytest.mark.filterwarnings("error")
def test_a_chinese_class_name_is_drawn_as_text_without_a_warning():
    chart = base64.b64decode(
        str(plots.confusion(np.eye(2, dtype=int), ["帽子", "鞋"])).split(",")[1]
    )
    assert ">帽子<" in chart.decode()


def test_only_losses_are_plotted_as_losses():
    epoch = {"stage": "student", "epoch": 1, "loss": 2.0, "kl": 1.0, "slow_average_won": 1.0}
    chart = base64.b64decode(
        str(plots.learning_curves([epoch | {"val_natural": 50}])).split(",")[1]
    )
    assert (b">kl<" in chart, b"slow_average_won" in chart) == (True, False)


def test_each_picture_is_named_by_its_file(folder_run, images):
    page = html.unescape((folder_run / "report.html").read_text())
    figures = re.findall(
        r'<figcaption>(.*?)</fig.*?base64,(.*?)".*?<small>(.*?)</small>', page, re.S
    )
    assert len(figures) == 12
    for label, encoded, name in figures:
        assert name.startswith(f"train/{label}/")
        shown = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("L")
        np.testing.assert_allclose(np.array(shown, int), Image.open(images / name), atol=1)

import shutil

import pytest

from launch import main
from tests.support import FOLDER_CLASSES, assert_trees_equal, write_folders
from wscat_jax.data import folders, sources
from wscat_jax.utils.errors import UserError

CLEAN = "path,label\nx/0000.png,é\nx/0001.png,=b\nx/0002.png,\n"


@pytest.fixture
def load(tmp_path):
    root = write_folders(tmp_path / "my images", {"x": 4})

    def load(text, encoding="utf-8"):
        (root / "labels.csv").write_bytes(text.replace("ROOT", str(root)).encode(encoding))
        return folders.load(root, table=root / "labels.csv")

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("path", "Path"),
        "My labels,\n\n" + CLEAN + ",\n\n",
        CLEAN.replace("x/", "x\\").replace("é", "e\u0301").replace("=b", "'=b"),
        CLEAN.replace("x/", "./x/") + "x/0000.png,é\nx/0001.png\n",
        CLEAN.replace("x/", "ROOT/x/"),
        CLEAN.replace("x/", "../my images/x/"),
        '"note","label","path"\n"a, b","=b","x/0001.png"\n"two\nlines","é","x/0000.png"',
    ],
)
def test_a_table_as_people_save_it(text, load, caplog):
    dataset = load(text)
    assert dataset.class_names == ("=b", "é")
    assert dataset.file_names == ["x/0001.png", "x/0000.png", "x/0002.png", "x/0003.png"]
    assert dataset.train.labels.tolist() == [0, 1, -1, -1]
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\nx/9.png,é\n,é", "row 6 names 'x/9.png', which is no image .*; row 7 names ''"),
        (CLEAN + "../x/0003.png,é", "row 5 names"),
        (CLEAN + "./x/0000.png,=b", "row 5 labels x/0000.png '=b', but row 2 'é'"),
        (CLEAN + "x/0003.png,É", "row 5 spells the class 'é' as 'É'"),
        (CLEAN + "x/0003.png,=ｂ.", "row 5 spells the class '=b'"),
        (CLEAN + "x/0002.png,1\nx/0003.png,1.0", "row 6 spells the class '1'"),
        (CLEAN + "x/0003.png,#N/A", "row 5 .* leave it empty"),
        (CLEAN + "x/0003.png,a,b", "row 5 has more cells"),
        (CLEAN + 'x/0003.png,"a\n', "beyond row 4"),
        (CLEAN.replace("path", "file"), "columns path and label"),
        (CLEAN.replace("label", "label,label"), "a column twice"),
        (CLEAN.replace("=b", "é"), "at least two classes"),
    ],
)
def test_a_mistake_is_named_with_its_row(text, message, load):
    with pytest.raises(UserError, match=message):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_fix(encoding, load):
    with pytest.raises(UserError, match="Save it as CSV UTF-8"):
        load(CLEAN, encoding)


def test_a_table_adds_to_the_folders_and_never_moves_a_test_image(tmp_path):
    counts = {"train/a": 2, "train/b": 2, "unlabeled": 2, "val/a": 1, "test/b": 2, "test": 1}
    root, table = write_folders(tmp_path / "images", counts), tmp_path / "labels.csv"
    rows = "unlabeled/0001.png,c\ntrain/a/0001.png,\ntest/b/0000.png,\ntest/0000.png,c\n"
    table.write_text(f"path,label\n{rows}")
    by_table = folders.load(root, table=table)
    for old, new in [
        ("unlabeled/0001.png", "train/c"),
        ("train/a/0001.png", "unlabeled/0"),
        ("test/0000.png", "test/c"),
    ]:
        (root / new).mkdir()
        shutil.move(root / old, root / new)
    assert_trees_equal(by_table[:4], folders.load(root)[:4])
    table.write_text("path,label\ntest/b/0000.png,a")
    with pytest.raises(UserError, match=r"row 2 labels test/b/0000.png 'a', but its folder 'b'"):
        folders.load(root, table=table)


def test_the_output_of_predict_is_a_table(folder_run, images, tmp_path, monkeypatch):
    monkeypatch.chdir(images.parent)
    printed = main.run(["predict", f"--workdir={folder_run}", f"{images.name}/unlabeled"])
    (tmp_path / "labels.csv").write_text(printed)
    monkeypatch.chdir(tmp_path)
    dataset = sources.load("custom", str(images), labels="labels.csv")
    assert dataset.class_names == tuple(sorted(FOLDER_CLASSES))
    assert dataset.train.labels.tolist() == [0] * 65 + [1] * 75


def test_a_table_needs_a_folder(tmp_path):
    with pytest.raises(UserError, match="is not a file"):
        sources.load("custom", str(tmp_path), labels=str(tmp_path))
    with pytest.raises(UserError, match="must be their folder"):
        sources.load("digits", "", labels=__file__)

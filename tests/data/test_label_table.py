import shutil
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launch import main
from tests.support import FOLDER_CLASSES, assert_trees_equal, load_folder, write_folders
from wscat_jax.data import class_names, label_table, sources
from wscat_jax.data.class_names import DoubtfulNames
from wscat_jax.data.label_record import HEADER
from wscat_jax.data.table_columns import Columns
from wscat_jax.report.text import as_csv
from wscat_jax.settings import DataSettings
from wscat_jax.utils.errors import UserError

CLEAN = "path,label\nx/0000.png,é\nx/0001.png,=b\nx/0002.png,\n"
LABEL_STUDIO = """"annotation_id","annotator","animal","created_at","id","image","lead_time"
1,"1","é","2026-01-02",1,"/data/upload/3/8f3a2b1c-0000.png",2.5
2,"1","{""choices"": [""=b""]}","2026-01-02",2,"/data/local-files/?d=my%20images/x/0001.png",1.5
"""


@pytest.fixture
def load(tmp_path):
    root = write_folders(tmp_path / "my images", {"x": 4})

    def load(text, encoding="utf-8", **columns):
        (root / "labels.csv").write_bytes(text.replace("ROOT", str(root)).encode(encoding))
        return load_folder(root, labels=str(root / "labels.csv"), **columns)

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
        "x/0001.png,=b\npath,label\nx/0000.png,é\n",
        "path,label\nx/0000.png,é\nLabel,Path\n=b,x/0001.png\n",
        CLEAN + "x/0000.png,\u200bé\ufeff\n",
        "file_name,label\nx/0000.png,é\nx/0001.png,=b\n",
        "image,sender_id,label,kids\n0000,7,é,False\n0001,7,=b,True\n",
        "ImageId,Class\n0000.png,é\n0001.png,=b\n",
        ",id,breed\n0,0000,é\n1,0001,=b\n",
        "filename, =b, é, Unlabeled\n0000.png, 0, 1, 0\n0001.png, 1, 0, 0\n0002.png, 0, 0, 0\n",
        "0000.png\té\t0\t32\n0001.png\t=b\t4\t32\n",
        "x/0000.png é\nx/0001.png =b\n",
        "Made by hand, in May\nBild;Art\n0000.png;é\n0001.png;=b\n",
        "path,label\nC:\\other\\0000.png,é\nhttps://host/bucket/x/0001.png?token=1,=b\n",
        LABEL_STUDIO,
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
        (CLEAN + "./x/0000.png,=b", "row 5 labels x/0000.png '=b', but row 2 labels it 'é'"),
        (CLEAN + "x/0003.png,É", "row 5 spells the class 'é' as 'É'"),
        (CLEAN + "x/0003.png,=ｂ.", "row 5 spells the class '=b'"),
        (CLEAN + "x/0002.png,1\nx/0003.png,1.0", "row 6 spells the class '1'"),
        ('path,label,note\nx/0000.png,a,"\nx/0001.png,b,\nx/0002.png,b,"\n', "row 2 swallows"),
        (CLEAN + "x/0003.png,a,b", "row 5 has more cells"),
        (CLEAN + 'x/0003.png,"a\n', "beyond row 4"),
        ("file,shop,colour\nx/0000.png,a,b", "holds the labels: 'shop', 'colour'. Name it with"),
        ("path,guess,confidence\nx/0000.png,a,1\nx/0001.png,b,1", "data.label_column=NAME"),
        ("left,right,label\n0000.png,0001.png,a", "names the images: 'left', 'right'"),
        ("", "names the images: none"),
        ("x/9.png,é\n" + CLEAN, "row 1 names 'x/9.png'"),
        (CLEAN.replace("label", "label,label"), "a column twice"),
        (CLEAN.replace("=b", "é"), "at least two classes"),
    ],
)
def test_a_mistake_is_named_with_its_row(text, message, load):
    with pytest.raises(UserError, match=message):
        load(text)


@pytest.mark.parametrize(
    "cell",
    [
        *(
            "-1",
            "-1.0",
            "?",
            "None",
            "NaN",
            "#N/A",
            "#REF!",
            "#DIV/0!",
            "Err:502",
            "-",
            "unlabeled",
        ),
        *('["é", "=b"]', "['é', '=b']", '{"choices": ["é", "=b"]}', '[{"x": 1}]', "é; =b", '"'),
    ],
)
def test_what_is_no_single_label_is_no_class_and_is_named(cell, load, caplog):
    dataset = load(CLEAN + as_csv([("x/0003.png", cell)]))
    assert (dataset.class_names, dataset.train.labels.tolist()) == (("=b", "é"), [0, 1, -1, -1])
    assert "in row 5" in caplog.text


@pytest.mark.parametrize("name", ["tench, Tinca", "#1", "0", "[draft", "unknown", "می\u200cرود"])
def test_an_odd_name_is_still_a_class(name, load):
    assert name in load(CLEAN + as_csv([("x/0003.png", name)])).class_names


# Cells with all that CSV or a spreadsheet treats specially. A letter at each end makes it a name.
TEXT = st.text(",;|\t \"'=+-@#é字" + string.digits, max_size=6).map("a{}z".format)
CELLS = st.tuples(st.sampled_from(["", "=", "+", "-", "@", '"', "'"]), TEXT).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    classes=st.lists(CELLS, min_size=1, max_size=3, unique_by=class_names.canonical),
    numbers=st.dictionaries(CELLS.map("{}.png".format), st.integers(0, 3), min_size=1, max_size=6),
)
def test_a_table_of_labels_survives_being_written_and_read(classes, numbers, tmp_path_factory):
    labels = {name: [*classes, ""][n % (len(classes) + 1)] for name, n in numbers.items()}
    table = tmp_path_factory.getbasetemp() / "all_labels.csv"
    rows = [(name, label, "class folders") for name, label in labels.items()]
    table.write_bytes(as_csv([HEADER, *rows]).encode("utf-8-sig"))
    read = label_table.read(table, table.parent, labels, (), Columns(), DoubtfulNames())
    assert {name: row.label for name, row in read.items()} == labels


def test_the_columns_can_be_named(load):
    text = "left,right,shop,colour\n0000.png,0003.png,s,red\n0001.png,0002.png,s,blue"
    dataset = load(text, path_column="right", label_column="Colour")
    assert dataset.class_names == ("blue", "red")
    assert dataset.file_names[:2] == ["x/0002.png", "x/0003.png"]
    assert load("0000.png,5,1\n0001.png,5,2", label_column="3").class_names == ("1", "2")
    with pytest.raises(UserError, match=r"Unknown column 'color'. Did you mean 'colour'"):
        load(text, path_column="right", label_column="color")


def labels_of(root, counts, tables):
    """Each image's class, if the first of the `tables` is given."""
    write_folders(root, counts)
    for name, text in tables.items():
        (root / name).write_text(text)
    dataset = load_folder(root, labels=str(root / next(iter(tables))))
    numbers = [*dataset.train.labels, *dataset.test.labels]
    names = [*dataset.class_names, ""]
    return {file: names[n] for file, n in zip(dataset.file_names, numbers, strict=True)}


def test_roboflow_and_hugging_face_have_a_table_in_each_part(tmp_path):
    tables = {
        "train/_classes.csv": "filename, a, b\n0000.png, 1, 0\n0001.png, 0, 1\n0002.png, 1, 1",
        "valid/_classes.csv": "filename, a, b\n0000.png, 0, 1",
        "test/_classes.csv": "filename, a, b\n0000.png, 1, 0",
    }
    assert labels_of(tmp_path, {"train": 3, "valid": 1, "test": 1}, tables) == {
        **{"train/0000.png": "a", "train/0001.png": "b", "train/0002.png": ""},
        **{"valid/0000.png": "b", "test/0000.png": "a"},
    }


def test_tiny_imagenet_has_its_images_one_folder_down(tmp_path):
    counts = {"train/n01/images": 1, "train/n02/images": 1, "val/images": 1, "test/images": 1}
    assert labels_of(tmp_path, counts, {"val/val_annotations.txt": "0000.png\tn02\t0\t3"}) == {
        "train/n01/images/0000.png": "n01",
        "train/n02/images/0000.png": "n02",
        "val/images/0000.png": "n02",
    }


def test_kaggles_ids_mean_the_part_that_the_table_is_named_for(tmp_path):
    counts, text = {"train/train": 3, "test/test": 1}, "id,label\n0000,a\n0001,b"
    assert list(labels_of(tmp_path, counts, {"trainLabels.csv": text}).values()) == ["a", "b", ""]
    with pytest.raises(UserError, match=r"row 2 names '0000', which is either of test/test/0000"):
        labels_of(tmp_path, counts, {"labels.csv": text})


def test_a_path_through_another_folder_labels_nothing(tmp_path):
    with pytest.raises(UserError, match=r"row 2 names '/old/b/0001.png', which is no image"):
        labels_of(tmp_path, {"a": 2, "b": 1}, {"labels.csv": "path,label\n/old/b/0001.png,x"})


def test_a_folder_of_various_labels_is_no_class(tmp_path):
    text = "path,label\none/0000.png,a\none/0001.png,b\ntwo/0000.png,b\ntwo/0001.png,a"
    labels = labels_of(tmp_path, {"train/one": 3, "train/two": 2}, {"labels.csv": text})
    assert sorted(labels.values()) == ["", "a", "a", "b", "b"]


def test_a_misnamed_part_is_skipped_as_without_a_table(tmp_path, caplog):
    counts = {"train/a": 1, "train/b": 1, "testing/a": 1, "more/june": 1}
    labels = labels_of(tmp_path, counts, {"labels.csv": "path,label\ntrain/a/0000.png,a"})
    assert list(labels) == ["train/a/0000.png", "train/b/0000.png", "more/june/0000.png"]
    assert "Skipped the folders testing in" in caplog.text


def test_a_carriage_return_in_a_name_stays_in_its_cell(load, tmp_path):
    (tmp_path / "my images/x/0003.png").rename(tmp_path / "my images/x/a\r=1.png")
    line = as_csv([("x/a\r=1.png", "é")])
    assert line == '"x/a\r=1.png",é'
    assert load(CLEAN + line).file_names[2] == "x/a\r=1.png"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_fix(encoding, load):
    with pytest.raises(UserError, match="Save it as CSV UTF-8"):
        load(CLEAN, encoding)


def test_a_table_adds_to_the_folders_and_never_moves_a_test_image(tmp_path):
    counts = {"train/a": 2, "train/b": 2, "unlabeled": 2, "val/a": 1, "test/b": 2, "test": 1}
    root, table = write_folders(tmp_path / "images", counts), tmp_path / "labels.csv"
    rows = "unlabeled/0001.png,c\ntrain/a/0001.png,\ntest/b/0000.png,\ntest/0000.png,c\n"
    table.write_text(f"path,label\n{rows}")
    by_table = load_folder(root, labels=str(table))
    for old, new in [
        ("unlabeled/0001.png", "train/c"),
        ("train/a/0001.png", "unlabeled/0"),
        ("test/0000.png", "test/c"),
    ]:
        (root / new).mkdir()
        shutil.move(root / old, root / new)
    assert_trees_equal(by_table[:4], load_folder(root)[:4])
    table.write_text("path,label\ntest/b/0000.png,a")
    with pytest.raises(
        UserError, match=r"row 2 labels test/b/0000.png 'a', but its folder labels it 'b'"
    ):
        load_folder(root, labels=str(table))


def test_the_output_of_predict_is_a_table(folder_run, images, tmp_path, monkeypatch):
    monkeypatch.chdir(images.parent)
    printed = main.run(["predict", f"--workdir={folder_run}", f"{images.name}/unlabeled"])
    (tmp_path / "labels.csv").write_text(printed)
    monkeypatch.chdir(tmp_path)
    dataset = load_folder(images, labels="labels.csv")
    assert dataset.class_names == tuple(sorted(FOLDER_CLASSES))
    assert dataset.train.labels.tolist() == [0] * 65 + [1] * 75


def test_a_table_needs_a_folder(tmp_path):
    with pytest.raises(UserError, match="is not a file"):
        load_folder(tmp_path, labels=str(tmp_path))
    with pytest.raises(UserError, match="must be their folder"):
        sources.load(DataSettings(name="digits", labels=__file__))

"""Writes the small samples `e785177.tar.xz`, `1056fe9.tar.xz` and `c894175.tar.xz`.

Run it as `python -m tests.released.write_samples COMMIT`. It needs the project's git history and
the full samples in `../shared/released`. The tests need neither, since the samples are committed.

The released commit, and never a later one, has written every run in its sample:

- `finished/` is `digits:wscat` from the full sample, without its checkpoints and its pages.
- `finetuned/` is `custom:finetune` on the synthetic images in `photos/`, with the tiny random
  encoder in `vit/` and four more labels from `labels.csv`. Commit e785177 could not fine-tune. It
  has `pretrained/` instead, which is `custom:pretrained` with the architecture `support.tiny`.
- `stopped/` is that same run, ended by SIGTERM during the student's training.

The only edit is that the folder in which the runs were written reads `/home/user`.
"""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.released.samples import STORED_FOLDER
from tests.support import ROOT, write_encoder

# Its name is as long as `STORED_FOLDER`, which can so replace it in a safetensors header.
FOLDER = Path("/tmp/wscat")
CLASS_COLOURS = {"red": (20, 0, 0), "green": (0, 20, 0), "blue": (0, 0, 20)}
IMAGE_SIZE = 16
COMMON_KEYS = {
    "data.path": "photos",
    "teacher.model": "vit",
    "train.epochs": 12,
    "train.batch_size": 8,
    "train.attack_steps": 1,
    "train.validate_every": 4,
    "eval.attacks": "pgd",
    "eval.num_report_images": 4,
}
PRETRAINED_KEYS = {"model": "tiny", "data.image_size": 8}
FINETUNE_KEYS = {
    "model": "vit",
    "num_blocks": 1,
    "data.image_size": 28,
    "data.labels": "labels.csv",
    "train.learning_rate": 0.003,
}
# The released commit runs this script, with the helpers of its own tests.
RELEASED_SCRIPT = """
import signal, sys
import pytest
from launch import main
from tests import support

name, *flags = sys.argv[1:]
assert main.main(["train", f"--workdir={name}", *flags]) == 0
support.signal_at(pytest.MonkeyPatch(), signal.SIGTERM, 30)
assert main.main(["train", "--workdir=stopped", *flags]) == 128 + signal.SIGTERM
"""


def write_photos():
    """Writes JPEG files of smooth noise, whose tint gives their class, and a table of labels."""
    rng = np.random.default_rng(0)
    rows = ["path,label"]
    for split, count in (("train", 10), ("test", 8), ("unlabeled", 14)):
        for name, colour in CLASS_COLOURS.items():
            folder = FOLDER / "photos" / split / ("" if split == "unlabeled" else name)
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                coarse = rng.integers(0, 236, (5, 5, 3)) + colour
                image = Image.fromarray(coarse.astype(np.uint8)).resize((IMAGE_SIZE, IMAGE_SIZE))
                image.save(folder / f"{name}-{number}.jpg", quality=90)
    for name, number in (("red", 0), ("red", 1), ("green", 0), ("blue", 0)):
        rows.append(f"unlabeled/{name}-{number}.jpg,{name}")
    (FOLDER / "labels.csv").write_text("\n".join(rows) + "\n")


def train_with_release(commit):
    """Has the released commit write a finished run on the photos, and a stopped one."""
    source = FOLDER / "source"
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=source, check=True)
    if commit == "e785177":
        name, preset, keys = "pretrained", "pretrained", COMMON_KEYS | PRETRAINED_KEYS
    else:
        name, preset, keys = "finetuned", "finetune", COMMON_KEYS | FINETUNE_KEYS
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    python = ["env", f"PYTHONPATH={source}", "JAX_PLATFORMS=cpu", sys.executable]
    command = [*python, "-c", RELEASED_SCRIPT, name, f"--config=custom:{preset}", *flags]
    subprocess.run(command, cwd=FOLDER, check=True)
    shutil.rmtree(source)


def copy_finished_run(commit):
    """Unpacks the finished run on the digits from the full sample."""
    with tarfile.open(ROOT.parent / f"shared/released/{commit}.tar.gz") as archive:
        members = [member for member in archive if Path(member.name).parts[:1] == ("finished",)]
        archive.extractall(FOLDER, members, filter="data")


def remove_what_no_test_reads():
    """Removes the pages, TensorBoard's files, and the checkpoints of the finished runs."""
    for path in [*FOLDER.rglob("*.html"), *FOLDER.rglob(".lock")]:
        path.unlink()
    for path in [*FOLDER.glob("*/tensorboard"), *FOLDER.glob("*/checkpoints")]:
        if path != FOLDER / "stopped/checkpoints":
            shutil.rmtree(path)


def replace_folder_name():
    """Replaces the name of `FOLDER` by `STORED_FOLDER` wherever a run has stored it."""
    for path in FOLDER.glob("*/pseudo_labels.npz"):
        arrays = dict(np.load(path))
        if str(FOLDER) in str(arrays.get("outside_data")):
            arrays["outside_data"] = str(arrays["outside_data"]).replace(str(FOLDER), STORED_FOLDER)
            np.savez(path, **arrays)
    for suffix in ("json", "csv", "txt", "safetensors"):
        for path in FOLDER.rglob(f"*.{suffix}"):
            path.write_bytes(path.read_bytes().replace(bytes(FOLDER), STORED_FOLDER.encode()))


def without_owner(member):
    """Returns the archive's member without the user and group that own its file."""
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_sample(commit):
    """Writes the sample of one released commit beside this file."""
    FOLDER.mkdir()
    try:
        write_photos()
        write_encoder(FOLDER / "vit", patch_size=14, image_size=28)
        train_with_release(commit)
        copy_finished_run(commit)
        remove_what_no_test_reads()
        replace_folder_name()
        with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz"), "w:xz") as archive:
            for path in sorted(FOLDER.iterdir()):
                archive.add(path, path.name, filter=without_owner)
    finally:
        shutil.rmtree(FOLDER)


if __name__ == "__main__":
    write_sample(sys.argv[1])

"""Stores a run's labels, and hands them on to a run that starts from it."""

from wscat_jax.data import label_record
from wscat_jax.data.dataset import Dataset
from wscat_jax.data.label_record import HEADER, Label, LabelRecord
from wscat_jax.experiment import legacy, reading
from wscat_jax.experiment.workdir import Workdir
from wscat_jax.report.text import as_csv
from wscat_jax.utils import files


def inherited(workdir: Workdir, start_from: str) -> LabelRecord:
    """Once a run has begun, it goes by its own record, which holds what it has inherited."""
    if not start_from:
        return {}
    if workdir.label_record.exists():
        return _read(workdir)
    parent = Workdir(files.run_path(start_from))
    if parent.label_record.exists():
        return _read(parent)
    return legacy.labels(reading.read_config(parent)) if parent.config.exists() else {}


def write(workdir: Workdir, dataset: Dataset) -> None:
    """The record is for later runs. The table is for the user, who may edit it."""
    if not dataset.manifest or workdir.label_record.exists():
        return
    record = label_record.from_manifest(dataset.manifest)
    if not workdir.all_labels.exists():
        rows = [(name, label.name, label.source) for name, label in sorted(record.items())]
        files.write_bytes(workdir.all_labels, f"{as_csv([HEADER, *rows])}\n".encode("utf-8-sig"))
    files.write_json(workdir.label_record, {"labels": record})


def _read(workdir: Workdir) -> LabelRecord:
    stored = files.read_json(workdir.label_record)["labels"]
    return {name: Label(*fields) for name, fields in stored.items()}

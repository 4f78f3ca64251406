"""Amends a manifest: a label comes from a table, else from an earlier run, else from its folder."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from wscat_jax.data import class_names, label_record, label_table, layout, table_splits
from wscat_jax.data.class_names import DOUBTFUL_FOLDER, DoubtfulNames
from wscat_jax.data.label_record import LabelRecord
from wscat_jax.data.label_table import TableLabel
from wscat_jax.data.layout import top_folder
from wscat_jax.data.manifest import HELD_OUT, Manifest, classes
from wscat_jax.data.table_columns import Columns
from wscat_jax.utils.errors import UserError, list_some

log = logging.getLogger(__name__)


def amend(
    manifest: Manifest,
    root: Path,
    table: Path | None,
    columns: Columns,
    inherited: LabelRecord,
    doubtful: DoubtfulNames,
    *,
    tables_give_splits: bool = True,
) -> Manifest:
    """Returns the manifest with the labels of the `table`, and those that are `inherited`.

    The latter are of the run that this one starts from. Unless `tables_give_splits`, the names of
    the folders alone decide each image's split.
    """
    manifest = _with_clean_classes(manifest, doubtful)
    earlier = label_record.inherit(inherited, manifest)
    given = {name: entry.label for name, entry in earlier.items()}
    known = classes(manifest) | classes(earlier)
    rows = label_table.read(table, root, manifest, known, columns, doubtful) if table else {}
    given |= {name: row.label for name, row in rows.items() if row.label}
    batches = _batch_folders(manifest, given)
    skipped = _misnamed_splits(manifest, {*given, *rows}, {*known, *given.values()})
    layout.warn_of_skipped(sorted(skipped), root)
    by_folder = {
        name: entry.without_label() if (entry.split, entry.label) in batches else entry
        for name, entry in manifest.items()
        if top_folder(name) not in skipped
    }
    manifest = {**by_folder, **earlier}
    if tables_give_splits:
        manifest = table_splits.with_column(table_splits.with_class_folders(manifest, given), rows)
    manifest = with_table(manifest, rows, inherited=earlier)
    if tables_give_splits:
        table_splits.refuse_unread_splits(manifest, root)
    _warn_of_typos(manifest)
    return manifest


def with_table(
    manifest: Manifest, rows: Mapping[str, TableLabel], inherited: Collection[str] = ()
) -> Manifest:
    """A row may correct a label that is `inherited`. An empty one never takes that label away."""
    amended, problems, corrected = dict(manifest), [], []
    for name, row in rows.items():
        entry = manifest[name]
        before = entry.label
        is_kept = name in inherited or entry.split in HELD_OUT
        if row.label == before or (is_kept and not row.label):
            continue
        if before and row.label and (name in inherited or row.is_final):
            corrected.append(f"{name} from {before!r} to {row.label!r}")
        elif before and row.label:
            where = f"In {row.table}, row {row.row}"
            problems.append(f"{where} labels {name} {row.label!r}, but its folder {before!r}")
        amended[name] = entry._replace(label=row.label, source=str(row.table.resolve()))
    if problems:
        raise UserError(f"{list_some(problems, '. ')}.")
    if corrected:
        log.info("The table corrects %d labels: %s.", len(corrected), list_some(corrected))
    return amended


def _with_clean_classes(manifest: Manifest, doubtful: DoubtfulNames) -> Manifest:
    cleaned = {folder: class_names.clean(folder) for folder in classes(manifest)}
    of_test = {cleaned[e.label] for e in manifest.values() if e.label and e.split == "test"}
    doubtful.add_of_test(
        name for name in of_test if name == "-1" or DOUBTFUL_FOLDER.fullmatch(name)
    )
    no_classes = sorted(name for name in set(cleaned.values()) if not doubtful.is_class(name))
    for name in () if doubtful.is_final else filter(DOUBTFUL_FOLDER.fullmatch, no_classes):
        raise UserError(
            f"The folder {name!r} may be a class, or may hold images that have no label. If it is "
            "a class, rename it, or give test/ a folder of that name. If not, move its images to "
            "unlabeled/."
        )
    if no_classes:
        log.warning(
            "The images in folders called %s are taken as unlabelled. If that is a class, give it "
            "another name.",
            list_some(list(map(repr, no_classes))),
        )
    kept = {folder: name for folder, name in cleaned.items() if name not in ("", *no_classes)}
    return {
        name: e._replace(label=kept[e.label]) if e.label in kept else e.without_label()
        for name, e in manifest.items()
    }


def _batch_folders(manifest: Manifest, labels: Mapping[str, str]) -> set[tuple[str, str]]:
    """A folder such as train/batch1/ is no class, if most of its images have various `labels`."""
    in_folder, known = defaultdict(list), set(labels.values())
    for name, entry in manifest.items():
        in_folder[entry.split, entry.label].append(labels.get(name, ""))
    return {
        (split, folder)
        for (split, folder), found in in_folder.items()
        if folder not in known and len({*found} - {""}) > 1 and found.count("") < len(found) / 2
    }


def _misnamed_splits(manifest: Manifest, named: set[str], known: set[str]) -> set[str]:
    """A folder such as testing/ holds folders of `known` classes, and no image that is `named`."""
    by_class = {top_folder(name) for name in manifest if layout.subfolder(name) in known}
    return {top for top in by_class if not layout.split_of(top)} - set(map(top_folder, named))


def _warn_of_typos(manifest: Manifest) -> None:
    counts = Counter(entry.label for entry in manifest.values())
    for name, near in class_names.likely_typos(counts).items():
        log.warning(
            "The class %r has only %d of the labels, and %r has %d. Is it a typing mistake?",
            *(name, counts[name], near, counts[near]),
        )

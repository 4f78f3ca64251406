"""Saves a teacher's pseudo-labels, and the tables that help the user to label more images."""

from wscat_jax.data.prepared import Data
from wscat_jax.runtime import hosts
from wscat_jax.teachers import label_review
from wscat_jax.teachers.pseudo_labels import PseudoLabels
from wscat_jax.utils import files
from wscat_jax.workdir.paths import Workdir


def save(pseudo: PseudoLabels, data: Data, workdir: Workdir) -> None:
    """Writes the pseudo-labels, and the tables of images to label, doubtful labels and outliers.

    Only the leading host writes. A file that exists is left alone, since the user may be filling
    in a table.
    """
    if not hosts.is_leader():
        return
    if not workdir.pseudo_labels.exists():
        pseudo.save(workdir.pseudo_labels)
    class_names, file_names = data.class_names, data.dataset.file_names
    tables = {workdir.to_label: label_review.to_label(pseudo, class_names, file_names)}
    if pseudo.check:
        tables[workdir.doubtful_labels] = label_review.doubtful_labels(
            pseudo.check, data.known_labels, class_names, file_names
        )
    if pseudo.outliers is not None:
        tables[workdir.outliers] = label_review.outliers(pseudo, class_names, file_names)
    for path, table in tables.items():
        if not path.exists():
            files.write_bytes(path, table.encode("utf-8-sig"))  # Spreadsheets need the BOM.

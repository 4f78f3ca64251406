"""Refuses, before any work starts, flags that conflict and outputs that would replace a file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from wscat_jax.attacks.registry import bounded_names
from wscat_jax.attacks.threat import Threat
from wscat_jax.attacks.variants import attack_names
from wscat_jax.settings import ExperimentSettings
from wscat_jax.utils import files, own_files
from wscat_jax.utils.errors import UserError
from wscat_jax.workdir.paths import Workdir


def check_output(path: Path, flag: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuses an output that would replace any file but an earlier output of its kind.

    The files of a run are never replaced, whatever they hold.

    Args:
        path: the file to write.
        flag: the flag that named the file, for the message.
        is_ours: recognises an earlier output of the same kind.
    """
    workdir = Workdir.of_results(path.resolve().parent)
    if files.is_workdir(workdir.run_root) and path.resolve() in workdir.paths():
        raise UserError(f"{path} is one of the run's own files. Give {flag} another name.")
    own_files.check_replaceable(path, flag, is_ours)


def check_curve(settings: ExperimentSettings, threats: Sequence[Threat]) -> None:
    """Refuses several radii if `eval.attacks` names no attack that a radius bounds."""
    if len(threats) > 1 and not bounded_names(attack_names(settings.eval.attacks)):
        raise UserError("A curve needs an attack. Name one in eval.attacks.")


def check_adversarial_file(
    path: Path,
    settings: ExperimentSettings,
    threats: Sequence[Threat],
    root: Path,
    other_inputs: Sequence[Path | None],
) -> None:
    """Refuses --save-adversarial with several radii, or if it would replace another kind of file.

    Args:
        path: the value of --save-adversarial.
        settings: the evaluation's settings, which name its input files.
        threats: the threats that the evaluation is asked for.
        root: the work directory.
        other_inputs: the values of the flags that name further input files.
    """
    if len(threats) > 1:
        raise UserError("--save-adversarial writes the images of one radius. Give only one.")
    for input_path in (*other_inputs, settings.data.path, settings.data.pseudo_labels):
        if input_path and path.resolve() == files.absolute(files.run_path(input_path)):
            raise UserError(f"{path} is an input. Give --save-adversarial another name.")
    if not root.exists() and path.parent == root:
        return  # An audit has yet to make its work directory, so there is nothing to replace.
    check_output(path, "--save-adversarial", _holds_adversarial_images)


def _holds_adversarial_images(path: Path) -> bool:
    """Returns whether an earlier --save-adversarial wrote the file."""
    return own_files.holds_arrays(path, names=("clean", "epsilon"))

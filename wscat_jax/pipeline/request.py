"""Turns what a user asks for into settings. Every command, and `fit`, goes through this module.

Values come from three places. Each of them overrides the one before it.

1. The config and its presets. Without a config, that of the work directory takes its place.
2. The user's config file, whose assignments no preset overrides.
3. The command: its flags, its data set and the choices after the colon.

Keys that come from the last two are *stated*. A run that has begun keeps its stored values, so
that it goes on with the training that it began. If the command itself contradicts them,
`Run.check_same` refuses it.
"""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wscat_jax import config
from wscat_jax.attacks import checks
from wscat_jax.attacks.threat import NORMS, Threat
from wscat_jax.presets import AUTO
from wscat_jax.settings import THREAT_KEYS, ExperimentSettings, differences, shapes_training
from wscat_jax.utils import files, plugins
from wscat_jax.utils.errors import check_choice, list_some
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

DATA_KEYS = ("data.path", "data.labels", "data.path_column", "data.label_column")

log = logging.getLogger(__name__)


class Request(NamedTuple):
    """What a command asks for.

    Attributes:
        config: what --config names, with its presets applied, or None if there is no such flag.
        flags: the keys that the command sets, by their names with dots.
    """

    config: config.Config | None
    flags: Mapping[str, Any]

    def with_flags(self, flags: Mapping[str, Any]) -> "Request":
        """Returns the same request, with further flags."""
        return Request(self.config, {**self.flags, **flags})


def to_settings(request: Request, root: Path, *, is_audit: bool = False) -> ExperimentSettings:
    """Returns the checked settings of a request for the work directory `root`.

    Code of the user's own is imported only if the request names it, and never because a stored
    config does.

    Args:
        request: what the command asks for.
        root: the work directory, which need not exist.
        is_audit: whether an external model is evaluated. There is then no training to protect,
            and so a stored config overrides nothing.
    """
    requested = to_config(request, root)
    named_by_user = config.flatten(requested) if request.config is not None else request.flags
    plugins.trust(config.plugin_names(named_by_user))
    settings = config.freeze(requested)
    if request.config is None or not Workdir(root).config.exists():
        return settings
    stored = open_run(Workdir(root)).config.settings
    if not is_audit:
        return _resumed(request, settings, stored, root)
    if settings.data.path or settings.data.name != stored.data.name:
        return settings
    # The request does not say where the data is, so it stays where the last audit found it.
    location = {name: stored.values()[name] for name in DATA_KEYS if name not in settings.stated}
    return settings.updated(location)


def to_config(request: Request, root: Path) -> config.Config:
    """Returns the request's config with its flags applied, and checks it. It imports nothing.

    A request without a config takes the one that is stored in `root` or, if that holds no run yet,
    the one of the run that `train.start_from` names.
    """
    if request.config is not None:
        base = copy.deepcopy(request.config)
    else:
        origin = Workdir(root)
        parent = request.flags.get("train.start_from")
        if parent and not origin.config.exists():
            origin = Workdir(files.run_path(parent))
        stored = open_run(origin).config
        base = config.from_stored(stored.config, stored.stated)
        if "norm" in request.flags:  # The stored radius is one of the stored norm.
            base.stated.pop("epsilon", None)
    requested = config.update(base, request.flags)
    config.check(requested)
    return requested


def for_evaluation(
    request: Request, root: Path, radii: Sequence[float], *, is_audit: bool
) -> tuple[ExperimentSettings, list[Threat]]:
    """Returns the settings of the work directory, and the other threats that are asked for.

    A directory has one threat of its own, which a trained run never changes. If the request states
    another, that one is measured, and its results get a folder of their own. The list is empty if
    the request is for the directory's own threat alone.

    Args:
        request: what the command asks for.
        root: the work directory.
        radii: those of --epsilon, the largest last.
        is_audit: as for `to_settings`.
    """
    if not Workdir(root).config.exists():
        settings = to_settings(request, root, is_audit=is_audit)
        return settings, _threats(radii, settings.norm)
    stored = open_run(Workdir(root)).config.settings
    own_threat = Threat(stored.epsilon, norm=stored.norm)
    if is_audit and not radii and request.flags.keys().isdisjoint(THREAT_KEYS):
        # The threat of the audit's config becomes the directory's own.
        return to_settings(request, root, is_audit=True), []

    requested = to_config(request, root)
    config_threat = Threat(requested.epsilon, norm=requested.norm)
    if is_audit:
        asked_threat = config_threat
    else:  # A trained run keeps its own threat, unless another is stated.
        stated_in_file = {} if request.config is None else request.config.stated
        asked_threat = _with_stated(_with_stated(own_threat, stated_in_file), request.flags)
    at_own_threat = request.with_flags({"epsilon": own_threat.epsilon, "norm": own_threat.norm})
    settings = to_settings(at_own_threat, root, is_audit=is_audit)
    if radii or asked_threat != own_threat:
        return settings, _threats(radii or [asked_threat.epsilon], asked_threat.norm)
    if config_threat != own_threat:
        log.warning(
            "%s is attacked at its own epsilon of %s. For the config's %s, add --epsilon.",
            root,
            own_threat.describe(),
            config_threat.describe(),
        )
    return settings, []


def _with_stated(threat: Threat, values: Mapping[str, Any]) -> Threat:
    """Returns the `threat` changed by the keys `norm` and `epsilon`, where `values` has them.

    Another norm without an `epsilon` gets that norm's usual radius.
    """
    norm = values.get("norm", threat.norm)
    check_choice("norm", norm, NORMS)
    epsilon = threat.epsilon if norm == threat.norm else NORMS[norm].usual_epsilon
    return Threat(values.get("epsilon", epsilon), norm=norm)


def _threats(radii: Sequence[float], norm: str) -> list[Threat]:
    """Returns a checked threat for each radius."""
    threats = [Threat(epsilon, norm=norm) for epsilon in radii]
    for threat in threats:
        checks.check_epsilon(threat)
    return threats


def _resumed(
    request: Request, requested: ExperimentSettings, stored: ExperimentSettings, root: Path
) -> ExperimentSettings:
    """Returns the stored settings of a run that has begun, with the request's own changes.

    The command's flags and method replace stored values, and so do stated keys that do not affect
    training. Any other difference is logged and ignored.

    Args:
        request: what the command asks for. It has a config.
        requested: the settings that the request would give a new run.
        stored: the settings in the run's `config.json`.
        root: the work directory, for the warning.
    """
    assert request.config is not None
    values = {name: value for name, value in requested.values().items() if value is not AUTO}
    overriding = {*request.flags, "data.name"}
    overriding |= {name for name in requested.stated if not shapes_training(name)}
    if config.named_method(request.config.choices):
        overriding.add("method")
    if stored.teacher.method == "classifier" and not request.flags.get("teacher.method"):
        del values["teacher.method"]  # The run chose this teacher, whatever its preset said.
    settings = stored.updated({name: values[name] for name in overriding if name in values})
    ignored = differences(settings.values(), settings.values() | values)
    if ignored:
        log.warning("%s keeps the config that it began with: %s.", root, list_some(ignored, "; "))
    return dataclasses.replace(settings, stated=stored.stated | (overriding & requested.stated))

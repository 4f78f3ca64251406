"""Defines the results of an evaluation, the identity of what they measure, and their JSON."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import numpy as np

from wscat_jax.attacks.diagnostics import TOLERANCE, logits_agree
from wscat_jax.attacks.threat import Threat
from wscat_jax.utils.files import public_name


def accuracy_interval(percent: float, num_images: int) -> list[float]:
    """Returns Wilson's 95% interval for an accuracy on this many images, in percent.

    The interval keeps a width at 0% and at 100%.
    """
    return list(_wilson(round(percent * num_images / 100), num_images))


@functools.cache
def _wilson(count: int, total: int) -> tuple[float, ...]:
    """Returns Wilson's 95% interval for `count` successes in `total` trials, in percent."""
    from scipy import stats  # It takes a second to import, which `predict` need not wait for.

    ends = stats.binomtest(count, total).proportion_ci(method="wilson")
    return tuple(100 * float(end) for end in ends)


@dataclasses.dataclass(frozen=True)
class ModelFingerprint:
    """Identifies a model by a digest of its weights, and by its outputs on fixed images.

    The outputs change with the model's code, which the weights do not show. Logits are compared
    only on the images that both fingerprints have. So a model equals itself on any test set.

    Attributes:
        weights: the digest.
        outputs: two rows, each with one number for each image of noise. The first has a random
            projection of the logits, and the second has the norm of the input gradient.
        logits: the logits of the noise under "noise", and those of a few test images under the
            digest of these images.
    """

    weights: str
    outputs: Sequence[Sequence[float]] = ()
    logits: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __eq__(self, other: Any) -> bool:
        """Returns whether the weights are the same, and the outputs agree up to rounding."""
        if self.weights != other.weights:
            return False
        for images in self.logits.keys() & other.logits.keys():
            if not logits_agree(self.logits[images], other.logits[images]):
                return False
        return all(
            np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * np.abs(ours).max())
            for ours, theirs in zip(self.outputs, other.outputs, strict=True)
        )

    def __hash__(self) -> int:
        """Returns a hash of the weights alone, since equal models may round differently."""
        return hash(self.weights)


@dataclasses.dataclass(frozen=True)
class Identity:
    """The model, the images and the threat that a result was measured for.

    Caches, tables and comparisons decide by this alone whether two results measure the same thing.

    Attributes:
        model: the model's fingerprint.
        images: a digest of the test images, their labels and the order of sampling, if it is known.
        threat: the limits on the attacks.
    """

    model: ModelFingerprint
    images: str | None
    threat: Threat

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Returns the identity that a JSON object describes. The norm is L∞ unless it is given."""
        threat = stored["threat"]
        return cls(
            model=ModelFingerprint(**stored["model"]),
            images=stored["images"],
            threat=Threat.plain(threat["epsilon"], threat["bounds"], threat.get("norm", "linf")),
        )


class Baseline(TypedDict):
    """The name of the commonest class, and the accuracy of always answering it, in percent."""

    label: str
    accuracy: float


class ConfidenceCurve(TypedDict):
    """The clean accuracy on the images that the model is surest of.

    Attributes:
        confidence: rising levels of the largest softmax probability.
        kept: the percentage of the images that reach each level.
        accuracy: the accuracy on those images, in percent.
    """

    confidence: list[float]
    kept: list[float]
    accuracy: list[float]


class Headline(TypedDict):
    """How the robust accuracy in `Results.worst_case` came about.

    Attributes:
        kind: "measured" if AutoAttack saw every survivor, "upper bound" if it saw none, and
            otherwise "estimate".
        attacks: the attacks whose outcomes count.
        num_survivors: how many images withstood the attacks that ran on all of them.
        num_in_sample: how many of those survivors are in AutoAttack's sample.
        sample_margins: what that sample adds to the interval, below and above, in points.
        broken_in_sample: in an estimate, how many of the sampled survivors each attack broke. A
            member of AutoAttack goes by its own name.
    """

    kind: str
    attacks: list[str]
    num_survivors: int
    num_in_sample: int
    sample_margins: list[float]
    broken_in_sample: NotRequired[dict[str, int]]


class Gate(TypedDict):
    """Whether the robust accuracy reaches a threshold in percent, with the reason as a clause."""

    threshold: float
    passed: bool
    reason: str


class EpsilonCurve(TypedDict):
    """The accuracy under PGD at each radius, in percent, on a sample of `num_images` images."""

    num_images: int
    epsilon: list[float]
    pgd: list[float]


class ImageSet(NamedTuple):
    """Identifies the test images, so that two results can be compared without the data.

    Attributes:
        ids: a uint64 for each image, computed from its pixels.
        labels: the class of each image.
        shape: the [H, W, C] at which the images were evaluated.
        originals: a uint64 for each image, computed from its file or its pixels at full size.
    """

    ids: np.ndarray
    labels: np.ndarray
    shape: tuple[int, ...]
    originals: np.ndarray | None = None


class ReportImages(NamedTuple):
    """The first test images, with the data that the report's charts and pictures need.

    Attributes:
        names: a name for each picture.
        labels: the class of each image.
        images: the clean images and those under PGD, in [0, 1]. Like the names, both are empty if
            no pictures may be shown.
        logits: those of the clean images, and those under PGD.
        features: the same pair for the model's features, or nothing if it offers none.
        confusion: the matrix of `scores.confusion`, over all the clean test images.
        robust: [radii, images]. Whether each image survives PGD at each radius of the curve.
    """

    names: Sequence[str]
    labels: np.ndarray
    images: Sequence[np.ndarray]
    logits: Sequence[np.ndarray]
    features: Sequence[np.ndarray]
    confusion: np.ndarray
    robust: np.ndarray


class ModelProfile(NamedTuple):
    """The facts about one model that a comparison shows besides its accuracies.

    Attributes:
        num_parameters: the model's size.
        latency_ms: the time of a forward pass for one image.
        robust: as in `ReportImages`.
        names: the names of the first few of the report's images.
        pixels: uint8 [2, images, H, W, C]. Those images, clean and under PGD.
        predictions: [2, images]. The class that the model gives to each of them.
    """

    num_parameters: int
    latency_ms: float
    robust: np.ndarray
    names: np.ndarray
    pixels: np.ndarray
    predictions: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class _JsonValue:
    """A dataclass whose fields are the keys of a JSON object."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields by name, but none with `repr=False` and no unset optional one."""
        content = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_unset = field.default is None and value is None
            if field.repr and not is_unset:
                content[field.name] = value
        return content

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Returns the value that a JSON object describes. Keys that are no fields are ignored."""
        names = [field.name for field in dataclasses.fields(cls) if field.name in stored]
        return cls(**{name: stored[name] for name in names})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunInfo(_JsonValue):
    """The record of how a model was made. `docs/workdir.md` explains each field."""

    method: str
    model: str
    dataset: str
    num_labeled: int
    num_unlabeled: int
    uses_unlabeled: bool
    adversarial_training: bool | None  # This and the next are None for an external model.
    train_seconds: float | None
    device: str
    warnings: Sequence[str] = ()
    epoch_seconds: float | None = None
    best_epoch: int | None = None
    last_epoch: int | None = None  # It is set only for the model of a run's last epoch.
    validation_accuracy: float | None = None
    validation_num_images: int | None = None
    teacher_accuracy: float | None = None
    teacher_num_images: int | None = None
    teacher_test_accuracy: float | None = None
    teacher_test_num_images: int | None = None
    pseudo_label_accuracy: float | None = None
    relabeled_accuracy: float | None = None
    label_sources: Mapping[str, int] | None = None
    num_views: int | None = None
    num_extra: int | None = None
    unread_keys: Sequence[str] | None = None
    outside_data: str | None = None
    started_from: str | None = None
    reading: Sequence[str] | None = None
    left_out: Mapping[str, int] | None = None
    eval: Mapping[str, Any] | None = None
    own_epsilon: float | None = None

    def without_paths(self) -> "RunInfo":
        """Returns a copy that is fit to share, with each path cut down to its last name."""
        sources: Counter[str] = Counter()
        for source, count in (self.label_sources or {}).items():
            sources[public_name(source)] += count
        outside_data = _public_sources(self.outside_data or "", self.model)
        started_from = self.started_from
        if started_from:
            started_from = public_name(started_from)
        return dataclasses.replace(
            self,
            model=public_name(self.model),
            outside_data=outside_data or None,
            started_from=started_from,
            label_sources=dict(sources) or None,
        )


def _public_sources(text: str, model: str) -> str:
    """Returns sources that are joined by " and ", with each path cut down to its last name.

    A folder's name may hold " and " too. So a path goes on until it ends in .npz, or until another
    path or the run's `model` follows. After a path, no other name keeps what stands before a slash,
    since a model's owner on the hub cannot be told from a folder.
    """
    sources: list[str] = []
    has_seen_path = False
    is_in_path = False
    for part in text.split(" and "):
        begins_path = public_name(part) != part
        if is_in_path and not begins_path and part != model:
            sources[-1] += f" and {part}"
        else:
            sources.append(part)
            is_in_path = begins_path
        has_seen_path = has_seen_path or begins_path
        if has_seen_path and part.lower().endswith(".npz"):
            is_in_path = False
        if has_seen_path and (begins_path or part != model):
            sources[-1] = PurePosixPath(sources[-1]).name
    return " and ".join(sources)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores(_JsonValue):
    """Accuracies in percent, each with its 95% interval and its number of images.

    Each dict has an entry for every column, such as "natural" and the name of each attack.
    """

    accuracy: dict[str, float]
    interval: dict[str, list[float]]
    num_images: dict[str, int]

    @property
    def size(self) -> int:
        """The number of images that all columns share."""
        return min(self.num_images.values())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Results(Scores):
    """Everything that `evaluate` measures. Accuracies are in percent.

    A column is "natural" or the name of an attack. The figure to quote is
    `worst_case.accuracy["robust"]`.

    Attributes:
        accuracy: the accuracy in each column. It also has "mean", if that one's five parts ran.
        interval: the two ends of the 95% interval of each accuracy.
        num_images: the number of images behind each accuracy.
        worst_case: the same three dicts for "robust", which is the accuracy under all the attacks
            together, and for "natural".
        headline: how that robust accuracy came about.
        per_class: the accuracy on each class, for each column and for "robust".
        same_images: the scores of all columns on the images that they share, if they differ in
            their numbers of images.
        outcomes: for each column, whether each image stayed correct. Under "robust", it says
            whether no attack has broken the image. An estimated robust accuracy is lower than the
            mean of that, if AutoAttack broke further images in its sample. A column that covers
            all the images is in the caller's order, and `rows_of` gives the rows of any column.
        rows: the rows of the largest sample, if one was drawn at random.
        adversarial: with `keep_adversarial`, each attack's images. Under "pgd_correct" and so on,
            it says whether the model is right on them.
        gate: with `fail_under`, whether the gate has `passed`, with its `threshold` and `reason`.
        warnings: reasons to distrust the figures, as sentences.
        autoattack_stages: the accuracy after each of AutoAttack's four attacks.
        nrf_distance: the mean L2 distance of the images that the NRF attack broke.
        baseline: the `label` of the commonest class, and the `accuracy` of always answering it.
        by_confidence: the natural accuracy on the images that the model is surest of.
        epsilon_curve: the accuracy under PGD at radii from 0 to 2ε, if there is a report.
        identity: the model, the images and the threat that were measured.
        seed: the seed of the attacks.
        eot_samples: the number of draws that each gradient averaged, for a random model.
        class_names: the name of each logit.
        versions: those of this package and of JAX, and the device that evaluated.
        theory: the estimates for the paper's theorems, if a run asked for them.
        run: how the model was made, if the results are those of a run.
        is_withheld: whether the figures may be wrong, so that they must not be shown as a result.
            `evaluate` never sets it. It is set when stored results are read.
        robust: each image's chance of being robust. Their mean is the robust accuracy.
        image_set: identifies the test images.
        report_images: the data for the report's charts and pictures.
        profile: the model's size and latency, for a comparison.
    """

    identity: Identity
    seed: int
    eot_samples: int | None = None
    class_names: Sequence[str] = ()
    warnings: Sequence[str] = ()
    per_class: dict[str, list[float | None]] | None = None
    same_images: Scores | None = None
    worst_case: Scores | None = None
    headline: Headline | None = None
    gate: Gate | None = None
    rows: list[int] | None = None
    autoattack_stages: dict[str, float] | None = None
    nrf_distance: float | None = None
    baseline: Baseline | None = None
    by_confidence: ConfidenceCurve | None = None
    epsilon_curve: EpsilonCurve | None = None
    theory: Mapping[str, Any] | None = None
    versions: Mapping[str, str] | None = None
    run: RunInfo | None = None
    # With `repr=False`, these fields stay out of the JSON.
    is_withheld: bool = dataclasses.field(default=False, repr=False)
    robust: np.ndarray | None = dataclasses.field(default=None, repr=False)
    outcomes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    adversarial: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    image_set: ImageSet | None = dataclasses.field(default=None, repr=False)
    report_images: ReportImages | None = dataclasses.field(default=None, repr=False)
    profile: ModelProfile | None = dataclasses.field(default=None, repr=False)

    @property
    def epsilon(self) -> float:
        """The radius of the attacks."""
        return self.identity.threat.epsilon

    @property
    def info(self) -> RunInfo:
        """The field `run`, for callers that know these results to be those of a run."""
        assert self.run
        return self.run

    @property
    def robust_kind(self) -> str:
        """Whether the robust accuracy is "measured", an "estimate" or an "upper bound".

        Without a `headline`, `worst_case` covers only the images that every attack took. It then
        counts as measured if AutoAttack was among the attacks.
        """
        if self.headline:
            return self.headline["kind"]
        return "measured" if "autoattack" in self.accuracy else "upper bound"

    def rows_of(self, column: str) -> np.ndarray:
        """Returns, for each entry of `outcomes[column]`, its row among the caller's images.

        A column that covers all the images is in their own order. A smaller one has the first
        of `rows`, or the first images if those were in a random order already.
        """
        size = self.num_images["natural" if column == "robust" else column]
        if self.rows is None or size > len(self.rows):
            return np.arange(size)
        return np.array(self.rows[:size])

    def samples(self) -> list[Scores]:
        """Returns the scores grouped by the number of images that they cover, the largest first.

        The last group has every column, scored on the images that all columns share.
        """
        samples = []
        for size in sorted(set(self.num_images.values()), reverse=True):
            names = [name for name, count in self.num_images.items() if count == size]
            samples.append(
                Scores(
                    accuracy={name: self.accuracy[name] for name in names},
                    interval={name: self.interval[name] for name in names},
                    num_images=dict.fromkeys(names, size),
                )
            )
        return [*samples[:-1], self.same_images or samples[-1]]

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of `results.json`, with the fields of `run` at the top level."""
        content = self.run.to_dict() if self.run else {}
        content["epsilon"] = self.epsilon
        for name, value in super().to_dict().items():
            if name in ("identity", "same_images", "worst_case"):
                content[name] = dataclasses.asdict(value)
            elif name != "run":
                content[name] = value
        return content

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Returns the results that the content of a `results.json` describes, without arrays."""
        fields = dict(stored)
        fields["identity"] = Identity.from_dict(stored["identity"])
        fields["run"] = RunInfo.from_dict(stored) if "method" in stored else None
        for name in ("same_images", "worst_case"):
            if name in stored:
                fields[name] = Scores.from_dict(stored[name])
        return super().from_dict(fields)

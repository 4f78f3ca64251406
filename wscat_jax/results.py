"""The results of an evaluation, the identity of what they measure, and their form in JSON."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np

from wscat_jax.attacks.diagnostics import TOLERANCE, agree
from wscat_jax.attacks.threat import Threat
from wscat_jax.utils.files import public_name


def accuracy_interval(percent: float, num_images: int) -> list[float]:
    """Wilson's 95% interval, in percent. It keeps a width at 0% and at 100%."""
    return list(_wilson(round(percent * num_images / 100), num_images))


@functools.cache
def _wilson(count: int, total: int) -> tuple[float, ...]:
    from scipy import stats  # It takes a second to import, which `predict` need not wait for.

    ends = stats.binomtest(count, total).proportion_ci(method="wilson")
    return tuple(100 * float(end) for end in ends)


@dataclasses.dataclass(frozen=True)
class ModelFingerprint:
    """A digest of a model's weights, and its outputs on fixed images.

    The outputs change with the model's code, which the weights do not show. Two fingerprints are
    equal if they agree in all that both have seen. So one model is itself on any test set, and in
    results that were stored without `logits`.

    Attributes:
        weights: the digest.
        outputs: for each image of noise, a projection of its logits, and then its gradient's norm.
        logits: those of the noise under "noise", and those of a few test images under their digest.
    """

    weights: str
    outputs: Sequence[Sequence[float]] = ()
    logits: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __eq__(self, other: Any) -> bool:
        if self.weights != other.weights:
            return False
        for images in self.logits.keys() & other.logits.keys():
            if not agree(self.logits[images], other.logits[images]):
                return False
        return all(
            np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * np.abs(ours).max())
            for ours, theirs in zip(self.outputs, other.outputs, strict=True)
        )

    def __hash__(self) -> int:
        return hash(self.weights)


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a result is a result of. Caches, tables and comparisons go by this alone."""

    model: ModelFingerprint
    images: str | None  # A digest of the test images, their labels and the order of sampling.
    threat: Threat

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        threat = Threat.plain(**{"norm": "linf", **stored["threat"]})
        return cls(ModelFingerprint(**stored["model"]), stored["images"], threat)


class Baseline(TypedDict):
    """The accuracy of always answering the commonest class."""

    label: str
    accuracy: float


class ConfidenceCurve(TypedDict):
    """The percentage of the images that reach each confidence, and the accuracy on those."""

    confidence: list[float]
    kept: list[float]
    accuracy: list[float]


class Headline(TypedDict):
    """How the robust figure of `worst_case` came about."""

    kind: (
        str  # "measured" if AutoAttack saw every survivor, "upper bound" if none, else "estimate".
    )
    attacks: list[str]  # That it rests on.
    num_survivors: int  # Of the attacks that ran on all the images.
    num_in_sample: int  # Those of them that the other attacks took.
    sample_margins: list[
        float
    ]  # What that sample adds to the interval, below and above, in points.


class Gate(TypedDict):
    threshold: float
    passed: bool
    reason: str


class EpsilonCurve(TypedDict):
    num_images: int
    epsilon: list[float]
    pgd: list[float]


class ImageSet(NamedTuple):
    """Stands for the test images, so that two results can be compared without the data."""

    ids: np.ndarray  # A uint64 for each image, from its pixels.
    labels: np.ndarray
    shape: tuple[int, ...]
    originals: np.ndarray | None = None  # A uint64 for each one's file, or its pixels at full size.


class ReportImages(NamedTuple):
    """The first test images, as the report draws them. Each pair is (clean, under PGD)."""

    names: Sequence[str]
    labels: np.ndarray
    images: Sequence[np.ndarray]  # In [0, 1].
    logits: Sequence[np.ndarray]
    features: Sequence[np.ndarray]  # Empty if the model offers none.
    confusion: np.ndarray  # As `scores.confusion` counts it over all the clean test images.
    robust: np.ndarray  # [radii, images]: which survive PGD at each radius of the curve.


class ModelProfile(NamedTuple):
    """What a comparison shows of one model besides its accuracies."""

    num_parameters: int
    latency_ms: float  # For one image.
    robust: np.ndarray  # As in `ReportImages`.
    names: np.ndarray  # Of the first few of those images.
    pixels: np.ndarray  # uint8 [2, images, H, W, C]: clean, and under PGD.
    predictions: np.ndarray  # [2, images]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _JsonValue:
    """Its fields are the keys of a JSON object. Optional ones are left out while they are None."""

    def to_dict(self) -> dict[str, Any]:
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.repr and not (field.default is None and getattr(self, field.name) is None)
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls) if field.name in stored]
        return cls(**{name: stored[name] for name in names})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunInfo(_JsonValue):
    """How a model was made. `docs/workdir.md` explains each field."""

    method: str
    model: str
    dataset: str
    num_labeled: int
    num_unlabeled: int
    uses_unlabeled: bool
    adversarial_training: bool | None  # None for an audit, as is the time.
    train_seconds: float | None
    device: str
    warnings: Sequence[str] = ()
    epoch_seconds: float | None = None
    best_epoch: int | None = None
    validation_accuracy: float | None = None
    validation_num_images: int | None = None
    teacher_accuracy: float | None = None
    teacher_num_images: int | None = None
    teacher_test_accuracy: float | None = None
    teacher_test_num_images: int | None = None
    pseudo_label_accuracy: float | None = None
    relabeled_accuracy: float | None = None
    label_sources: Mapping[str, int] | None = None
    num_extra: int | None = None
    unread_keys: Sequence[str] | None = None
    outside_data: str | None = None
    started_from: str | None = None
    reading: Sequence[str] | None = None
    left_out: Mapping[str, int] | None = None
    eval: Mapping[str, Any] | None = None
    own_epsilon: float | None = None

    def without_paths(self) -> "RunInfo":
        """Results are made to be shared, so a folder or a file goes by its last name."""
        sources: Counter[str] = Counter()
        for source, count in (self.label_sources or {}).items():
            sources[public_name(source)] += count
        outside_data = _public_sources(self.outside_data or "", self.model)
        return dataclasses.replace(
            self,
            model=public_name(self.model),
            outside_data=outside_data or None,
            started_from=self.started_from and public_name(self.started_from),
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
    """Percentages and their 95% intervals, under "natural" and the name of each attack."""

    accuracy: dict[str, float]
    interval: dict[str, list[float]]
    num_images: dict[str, int]

    @property
    def size(self) -> int:
        """The number of images that all columns share."""
        return min(self.num_images.values())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Results(Scores):
    """All that `evaluate` measures. `docs/library.md` explains each field."""

    identity: Identity
    seed: int
    class_names: Sequence[str] = ()
    warnings: Sequence[str] = ()
    per_class: dict[str, list[float | None]] | None = None
    same_images: Scores | None = None
    worst_case: Scores | None = None
    headline: Headline | None = None
    gate: Gate | None = None
    rows: list[int] | None = None  # Of the largest sample that was drawn. See `rows_of`.
    autoattack_stages: dict[str, float] | None = None
    nrf_distance: float | None = None
    baseline: Baseline | None = None
    by_confidence: ConfidenceCurve | None = None
    epsilon_curve: EpsilonCurve | None = None
    theory: Mapping[str, Any] | None = None
    versions: Mapping[str, str] | None = None
    run: RunInfo | None = None
    # These stay out of the JSON.
    is_false: bool = dataclasses.field(default=False, repr=False)  # As an old one's warnings show.
    robust: np.ndarray | None = dataclasses.field(default=None, repr=False)  # Each image's chance.
    outcomes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    adversarial: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    image_set: ImageSet | None = dataclasses.field(default=None, repr=False)
    report_images: ReportImages | None = dataclasses.field(default=None, repr=False)
    profile: ModelProfile | None = dataclasses.field(default=None, repr=False)

    @property
    def epsilon(self) -> float:
        return self.identity.threat.epsilon

    @property
    def info(self) -> RunInfo:
        """`run`, for results that are known to be those of a run."""
        assert self.run
        return self.run

    @property
    def robust_kind(self) -> str:
        """As in `Headline`. Without one, `worst_case` is of the images that every attack took."""
        if self.headline:
            return self.headline["kind"]
        return "measured" if "autoattack" in self.accuracy else "upper bound"

    def rows_of(self, column: str) -> np.ndarray:
        """Returns the row of the given images that each entry of `outcomes[column]` is of.

        A column that covers all the images is in their own order. A smaller one has the first
        of `rows`, or the first images if those were in a random order already.
        """
        size = self.num_images[column]
        if self.rows is None or size > len(self.rows):
            return np.arange(size)
        return np.array(self.rows[:size])

    def samples(self) -> list[Scores]:
        """The scores of each sample of images, the largest first. The last has every column."""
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
        """The content of `results.json`."""
        fields = super().to_dict()
        run = fields.pop("run").to_dict() if self.run else {}
        for name in {"identity", "same_images", "worst_case"} & set(fields):
            fields[name] = dataclasses.asdict(fields[name])
        return run | {"epsilon": self.epsilon} | fields

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        nested: dict[str, Any] = {"identity": Identity.from_dict(stored["identity"])}
        nested["run"] = RunInfo.from_dict(stored) if "method" in stored else None
        for name in {"same_images", "worst_case"} & set(stored):
            nested[name] = Scores.from_dict(stored[name])
        return super().from_dict({**stored, **nested})

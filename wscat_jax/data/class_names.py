"""Decides what the text of a label means: a class, no label at all, or a misspelt class."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

# The texts that people and programs write for a missing value, and the errors of a spreadsheet.
NO_LABEL = re.compile(
    r"-1([.,]0+)?|#?n/a|<?na>?|nan|null|none|undefined|unlabell?ed|no[ _-]?label|\?+|\[\]"
    r"|#\w+(/0)?[!?]|#nv|##+|err:\d+",
    re.IGNORECASE,
)
# Some of those texts could as well name a class, so they are doubtful. Fewer are doubtful in a
# table's cell than as a folder's name, because programs write the others into cells.
DOUBTFUL_CELL = re.compile(r"none|(?i:no[ _-]?label)")
DOUBTFUL_FOLDER = re.compile(r"none|null|nan?|undefined|no[ _-]?label", re.IGNORECASE)

INVISIBLE_CATEGORY = "Cf"  # Unicode's category of formatting characters.
JOINERS = "\u200c\u200d"  # These are invisible too, but they spell words in Persian and in emoji.

TYPO_RATIO = 5  # A class may be a typo for a similar name that has this many times its labels.
MIN_TYPO_LENGTH = 3  # Only names from this length up to the next are searched for typos.
MAX_TYPO_LENGTH = 100


def clean(text: str) -> str:
    """Returns the text with its accents in NFC, and without invisible characters or outer spaces.

    Zero-width joiners are kept, unless the rest of the text is ASCII.
    """
    with_joiners = "".join(
        character
        for character in text
        if unicodedata.category(character) != INVISIBLE_CATEGORY or character in JOINERS
    )
    visible = "".join(character for character in with_joiners if character not in JOINERS)
    kept = visible if visible.isascii() else with_joiners
    return unicodedata.normalize("NFC", kept).strip()


def canonical(label: str) -> str:
    """Returns a spelling that is equal for labels which probably mean the same class.

    Examples are "Hat" and "hat.", or "1" and "1.0".
    """
    folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")
    single_spaced = " ".join(folded.split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", single_spaced)


def is_no_label(text: str) -> bool:
    """Returns whether the text is a usual way to mark a missing value, such as "N/A" or "-1"."""
    return bool(NO_LABEL.fullmatch(text))


def are_only_numbered(names: Sequence[str]) -> bool:
    """Returns whether the class names are just "0", "1", "2" and so on, in that order."""
    return list(names) == [str(number) for number in range(len(names))]


class DoubtfulNames:
    """Decides whether a name such as `none` is a class, or marks a missing label.

    Such a name is a class if it is known as one beforehand, or if a test image has it as its label.

    Attributes:
        is_final: whether the known classes are all that there are. If so, test images add none,
            and any other doubtful name means "no label" instead of being refused as unclear.
    """

    def __init__(self, classes: Iterable[str] = (), *, is_final: bool = False) -> None:
        """Starts from the `classes` that are known beforehand, as from a model."""
        self._classes = {canonical(name) for name in classes if is_no_label(name)}
        self.is_final = is_final

    def add_test_labels(self, names: Iterable[str]) -> None:
        """Accepts these labels of test images as classes, unless the known classes are final."""
        if not self.is_final:
            self._classes.update(canonical(name) for name in names)

    def is_class(self, name: str) -> bool:
        """Returns whether the name is a class: an ordinary name, or an accepted doubtful one."""
        return not is_no_label(name) or canonical(name) in self._classes


def labels_in_cell(text: str, known_labels: Collection[str]) -> list[str]:
    """Returns the labels that one cell of a table holds, which is usually just the cell's text.

    A cell may also hold a list in JSON, or join several `known_labels` by commas, semicolons or
    bars. JSON that is not a plain list of labels gives no label.
    """
    if text.startswith(("[", "{")):
        labels = _labels_in_json(text)
        if labels is not None:
            return labels
    parts = [part.strip() for part in re.split("[,;|]", text)]
    if all(part in known_labels for part in parts):
        return parts
    return [text]


def likely_typos(counts: Mapping[str, int]) -> dict[str, str]:
    """Returns a map from each rare class that looks like a typo to the common class it resembles.

    Two names resemble each other if one letter was added, lost, changed or moved. Names with digits
    are passed over.

    Args:
        counts: the number of labels of each class, by its name.
    """
    words = [
        name
        for name in counts
        if MIN_TYPO_LENGTH <= len(name) <= MAX_TYPO_LENGTH and not re.search(r"\d", name)
    ]
    commonest_with_spelling: dict[str, str] = {}
    typos = {}
    for name in sorted(words, key=lambda word: counts[word], reverse=True):
        for spelling in sorted(_with_one_letter_dropped(name.casefold())):
            similar = commonest_with_spelling.setdefault(spelling, name)
            if counts[similar] >= TYPO_RATIO * counts[name]:
                typos[name] = similar
    return typos


def _labels_in_json(text: str) -> list[str] | None:
    """Returns the labels of a JSON list, or of an object's "choices". None means it is not JSON.

    Any other JSON gives an empty list. Single quotes are accepted, since pandas writes a list as
    Python does.
    """
    for candidate in (text, text.replace("'", '"')):
        try:
            parsed = json.loads(candidate)
        except (ValueError, RecursionError):
            continue
        items = parsed.get("choices") if isinstance(parsed, dict) else parsed
        if isinstance(items, list) and all(isinstance(item, str | int) for item in items):
            return [clean(str(item)) for item in items]
        return []
    return None


def _with_one_letter_dropped(name: str) -> set[str]:
    """Returns the name itself, and every spelling of it that lacks one letter.

    Two names share one of these spellings if a letter was added, lost, changed or moved.
    """
    shortened = {name[:position] + name[position + 1 :] for position in range(len(name))}
    return {name, *shortened}

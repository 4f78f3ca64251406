"""What a label's text means: a class, no label at all, or a slip for another class."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

# What people and programs write for a missing value, and the errors of a spreadsheet.
NO_LABEL = re.compile(
    r"-1([.,]0+)?|#?n/a|<?na>?|nan|null|none|undefined|unlabell?ed|no[ _-]?label|\?+|\[\]"
    r"|#\w+(/0)?[!?]|#nv|##+|err:\d+",
    re.IGNORECASE,
)
# Of those, the words that could as well name a class. In a cell, programs write the others.
DOUBTFUL_CELL = re.compile(r"none|(?i:no[ _-]?label)")
DOUBTFUL_FOLDER = re.compile(r"none|null|nan?|undefined|no[ _-]?label", re.IGNORECASE)
JOINERS = "\u200c\u200d"  # They are invisible, but they spell words in Persian and in emoji.
TYPO_RATIO = 5  # A class may be a slip for a near one that has so many times its labels.


def clean(text: str) -> str:
    """One spelling of accents, without invisible characters or the spaces around it."""
    visible = "".join(c for c in text if unicodedata.category(c) != "Cf" or c in JOINERS)
    letters = visible.translate(dict.fromkeys(map(ord, JOINERS)))
    return unicodedata.normalize("NFC", letters if letters.isascii() else visible).strip()


def is_no_label(text: str) -> bool:
    return bool(NO_LABEL.fullmatch(text))


class DoubtfulNames:
    """Decides whether a name such as `none` is a class. It is, if a model or a test image has it.

    Attributes:
        is_final: whether the `classes` are all that there are, as in a run that has begun.
    """

    def __init__(self, classes: Iterable[str] = (), *, is_final: bool = False) -> None:
        self._classes, self.is_final = set(map(canonical, filter(is_no_label, classes))), is_final

    def add_of_test(self, names: Iterable[str]) -> None:
        if not self.is_final:
            self._classes |= set(map(canonical, names))

    def is_class(self, name: str) -> bool:
        return not is_no_label(name) or canonical(name) in self._classes


def choices(text: str, others: Collection[str]) -> list[str]:
    """The labels in one cell, which may be a list in JSON or may join some of the `others`."""
    if text.startswith(("[", "{")):
        for quoted in (text, text.replace("'", '"')):  # pandas writes a list as Python does.
            try:
                listed = json.loads(quoted)
            except (ValueError, RecursionError):
                continue
            listed = listed.get("choices", ()) if isinstance(listed, dict) else listed
            is_flat = isinstance(listed, list) and all(isinstance(x, str | int) for x in listed)
            return [clean(str(item)) for item in listed] if is_flat else []
    parts = [part.strip() for part in re.split("[,;|]", text)]
    return parts if all(part in others for part in parts) else [text]


def canonical(label: str) -> str:
    """Equal for labels that probably mean one class, such as Hat and hat, or 1 and 1.0."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".\0").split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", plain)


def likely_typos(counts: Mapping[str, int]) -> dict[str, str]:
    """Each rare class that is one slip of the fingers away from a common one, with that one."""

    def shortened(name: str) -> set[str]:
        """Two names share one of these if a letter was added, lost, changed or moved."""
        return {name, *(name[:i] + name[i + 1 :] for i in range(len(name)))}

    words = [name for name in counts if 3 <= len(name) <= 100 and not re.search(r"\d", name)]
    commonest: dict[str, str] = {}
    typos = {}
    for name in sorted(words, key=counts.__getitem__, reverse=True):
        for form in sorted(shortened(name.casefold())):
            near = commonest.setdefault(form, name)
            if counts[near] >= TYPO_RATIO * counts[name]:
                typos[name] = near
    return typos

"""Gives random access to TFRecord files, which TensorFlow itself reads only in order."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

# In a file, each record is stored as its length, a checksum, its content, and another checksum.
LENGTH_BYTES = 8
CHECKSUM_BYTES = 4


class Records(Sequence[bytes]):
    """The serialised records of some TFRecord files, as one sequence that is read on demand."""

    def __init__(self, paths: Iterable[Path]) -> None:
        """Scans the files for the start and the length of every record."""
        self._locations: list[tuple[Path, int, int]] = []
        for path in paths:
            with path.open("rb") as file:
                while True:
                    header = file.read(LENGTH_BYTES + CHECKSUM_BYTES)
                    if not header:
                        break
                    start = file.tell()
                    length = int.from_bytes(header[:LENGTH_BYTES], "little")
                    self._locations.append((path, start, length))
                    file.seek(start + length + CHECKSUM_BYTES)

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: Any) -> Any:
        """Returns the bytes of the record at this index, which it reads from their file."""
        path, start, length = self._locations[index]
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)

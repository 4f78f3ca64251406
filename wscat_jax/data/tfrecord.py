"""Random access to TFRecord files, which TensorFlow itself reads only in order."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

LENGTH_BYTES = 8
CHECKSUM_BYTES = 4  # One follows the length, and one the record.


class Records(Sequence[bytes]):
    """The records of some files, read as they are asked for."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._locations: list[tuple[Path, int, int]] = []
        for path in paths:
            with path.open("rb") as file:
                while header := file.read(LENGTH_BYTES + CHECKSUM_BYTES):
                    start, length = file.tell(), int.from_bytes(header[:LENGTH_BYTES], "little")
                    self._locations.append((path, start, length))
                    file.seek(start + length + CHECKSUM_BYTES)

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: Any) -> Any:
        path, start, length = self._locations[index]
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)

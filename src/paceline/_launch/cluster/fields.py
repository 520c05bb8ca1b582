"""How a message names a field, such as `hosts[1].devices`, and quotes what the user wrote."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from paceline._protocol.errors import UsageError

_MOST_QUOTED = 60


class FieldError(UsageError):
    """A value broke a rule. Rules say what is wrong, and their callers add where, by `inside`."""

    def __init__(self, problem: str, field: str = "") -> None:
        super().__init__(problem)
        self.problem = problem  # Continues a sentence that starts with the field.
        self.field = field
        self.owner = ""  # The class that was being built, for as long as `field` is relative to it.

    def __str__(self) -> str:
        return f"{joined(self.owner, self.field)} {self.problem}"


@dataclass(frozen=True)
class Origin:
    """The file that a cluster was read from."""

    file: str
    lines: Mapping[str, int]  # By field, from 1. The field "" is the whole file.

    def locate(self, field: str) -> str:
        """A field that the file leaves out gets the line of what would hold it."""
        written = field
        while written not in self.lines:
            written = written[: max(written.rfind("."), written.rfind("["), 0)]
        return f"{self.file}:{self.lines[written]}: {field or 'the file'}"


@contextmanager
def inside(field: str, owner: str = "") -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        error.field, error.owner = joined(field, error.field), owner
        raise


def joined(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner[:1] not in ("", "[") else outer + inner


def wrong(value: object, expected: str) -> FieldError:
    return FieldError(f"is {quoted(value)}, but must be {expected}")


def clipped(text: str, most: int = _MOST_QUOTED) -> str:
    """Text that is short, and that cannot steer a terminal."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[: most + 1])
    return shown if len(shown) <= most else shown[:most] + "..."


def quoted(value: object) -> str:
    if value is None or (isinstance(value, str) and not value):
        return "empty"
    if isinstance(value, str):
        return f"'{clipped(value)}'"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    return clipped(reprlib.repr(value))

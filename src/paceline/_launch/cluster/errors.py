"""Builds error messages that name a field, such as `hosts[1].devices`, and quote its value."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from paceline._protocol.errors import UsageError

_MAX_QUOTED_CHARACTERS = 60


class FieldError(UsageError):
    """A value broke a rule. The rule says what is wrong, and its callers add the field's path."""

    def __init__(self, problem: str, field: str = "") -> None:
        super().__init__(problem)
        self.problem = problem  # Continues a sentence that starts with the field.
        self.field = field
        self.owner = ""  # The class that was being built, for as long as `field` is relative to it.

    def __str__(self) -> str:
        return f"{join_fields(self.owner, self.field)} {self.problem}"


@dataclass(frozen=True)
class Origin:
    """The file that a cluster was read from, and the line of each field in it."""

    file: str
    lines: Mapping[str, int]  # By field, from 1. The field "" is the whole file.

    def locate(self, field: str) -> str:
        """`file:line: field`. A field that is left out gets the line of what would hold it."""
        written = field
        while written not in self.lines:
            written = written[: max(written.rfind("."), written.rfind("["), 0)]
        return f"{self.file}:{self.lines[written]}: {field or 'the file'}"


@contextmanager
def in_field(field: str, owner: str = "") -> Iterator[None]:
    """Prefix `field` to the path of any `FieldError` that is raised meanwhile."""
    try:
        yield
    except FieldError as error:
        error.field, error.owner = join_fields(field, error.field), owner
        raise


def join_fields(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner[:1] not in ("", "[") else outer + inner


def invalid(value: object, expected: str) -> FieldError:
    return FieldError(f"is {quoted(value)}, but must be {expected}")


def clipped(text: str, limit: int = _MAX_QUOTED_CHARACTERS) -> str:
    """Text that is short, and that cannot steer a terminal."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[: limit + 1])
    return shown if len(shown) <= limit else shown[:limit] + "..."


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

"""A story as files: the report, a table, and plain text."""

import contextlib
import csv
import io
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from paceline._monitor import words
from paceline._monitor.sinks.document import document
from paceline._monitor.sinks.view import Viewer
from paceline._monitor.summary.summary import Summary
from paceline._protocol.errors import UsageError

REPORT = "report.html"

_DEVICES = (Path("/dev"), Path("/dev/fd"))
_RESOURCE_COLUMNS = ("cpu_pct", "ram_used", "gpu_pct", "vram_alloc", "vram_spill")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def save(path: str | os.PathLike[str], pieces: Iterable[str]) -> None:
    """Write a file whole or not at all. Raises `UsageError` if it cannot."""
    target = Path(path).expanduser()
    try:
        # A device or a pipe is added to and never replaced, even if /dev/stdout leads to a file.
        in_place = target.exists() and (not target.is_file() or target.parent in _DEVICES)
        target = target if in_place else target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        name = f".{os.getpid()}-{threading.get_ident()}.tmp"
        draft = target if in_place else target.with_name(name)
        try:
            mode = "a" if in_place else "w"
            with draft.open(mode, encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(pieces)
            if not in_place:
                draft.replace(target)
        finally:
            if not in_place:
                with contextlib.suppress(OSError):
                    draft.unlink()
    except OSError as error:
        why = "a part of that path is a file" if isinstance(error, FileExistsError) else None
        raise UsageError(f"cannot write {path}: {why or error.strerror}") from None


def page(update: dict[str, Any]) -> Iterator[str]:
    yield document(update)


def report(story: Summary, *, live: bool) -> Iterator[str]:
    return page(Viewer().update(story, live=live))


def table(story: Summary) -> Iterator[str]:
    """One row an epoch, counted from 1. A cell for what was not measured is empty."""
    names = list(dict.fromkeys(name for epoch in story.epochs for name in epoch.metrics))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["epoch", "duration_s", *_headings(names), *_RESOURCE_COLUMNS])
    for epoch in story.epochs:
        used = (getattr(epoch.resources, name) for name in _RESOURCE_COLUMNS)
        writer.writerow(
            [
                epoch.epoch + 1,
                round(epoch.duration_s, 6),
                *(epoch.metrics.get(name) for name in names),
                *(
                    value if value is None else round(value, 1 if "pct" in name else None)
                    for name, value in zip(_RESOURCE_COLUMNS, used, strict=True)
                ),
            ]
        )
    yield text.getvalue()


def text_log(story: Summary) -> Iterator[str]:
    """The epochs as the terminal showed them, and then the alerts."""
    for name, value in story.metadata.items():
        yield words.printable(f"# {name}: {value}") + "\n"
    for epoch in story.epochs:
        yield words.epoch_line(epoch, story.pace.epochs, None, story.unit) + "\n"
    for notice in story.notices:
        yield words.printable(f"# {words.clock(story.unix_time(notice.at))} {notice.text}") + "\n"
    yield f"# total: {words.duration(sum(epoch.duration_s for epoch in story.epochs))}\n"


def _headings(names: list[str]) -> Iterator[str]:
    """A spreadsheet must not run a name as a formula, and no two columns may share one."""
    taken = {"epoch", "duration_s", *_RESOURCE_COLUMNS}
    for name in names:
        heading = words.printable(name)
        if heading.lstrip().startswith(_FORMULA_STARTS):
            heading = f"'{heading}"
        while heading in taken:
            heading += " (metric)"
        taken.add(heading)
        yield heading

"""The files of a checkpoint, whatever they hold: it appears whole, is checked, and is pruned."""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from paceline._run_folder.folder import checkpoint_path, checkpoints_in

MAX_MANIFEST_BYTES = 64 * 2**20

MODEL, TRAINING, MANIFEST, SUMS = (
    "model.safetensors",
    "training.safetensors",
    "checkpoint.json",
    "SHA256SUMS",
)
_SUMMED = (MANIFEST, MODEL, TRAINING)
FILES = (*_SUMMED, SUMS)


class Damaged(Exception):
    """The files are not what was written."""


@contextlib.contextmanager
def draft_folder(folder: Path, round_: int, reason: str) -> Iterator[Path]:
    """A hidden folder for a checkpoint's files, which is gone afterwards unless it is published."""
    path = checkpoint_path(folder, round_, reason)
    draft = path.with_name(f".{round_}.{secrets.token_hex(4)}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, round_: int, reason: str, keep: int) -> Path:
    """Give a draft its name, and drop the checkpoints that it makes needless. Raises `OSError`."""
    folder = draft.parent.parent
    path = checkpoint_path(folder, round_, reason)
    for name in (*FILES, ""):
        _sync(draft / name)
    _rename(draft, path)
    _sync(path.parent)
    _prune(folder, round_, keep)
    return path


def write_sums(draft: Path) -> None:
    (draft / SUMS).write_text("".join(_sum_line(draft / name) for name in _SUMMED))


def _rename(draft: Path, path: Path) -> None:
    """Keep a sound checkpoint of that name: workers that lose their coordinator all write it."""
    try:
        draft.rename(path)
    except OSError:
        if not path.exists():
            raise
        try:
            verify(path)
        except (OSError, Damaged):
            shutil.rmtree(path)
            draft.rename(path)


def verify(path: Path) -> None:
    if (path / MANIFEST).stat().st_size > MAX_MANIFEST_BYTES:
        raise Damaged(f"{MANIFEST} is over the limit of {MAX_MANIFEST_BYTES:,} bytes")
    with (path / SUMS).open(errors="replace") as sums:
        lines = sums.read(1024).splitlines(keepends=True)
    for name in _SUMMED:
        if _sum_line(path / name) not in lines:
            raise Damaged(f"{name} does not match its checksum")


def _sum_line(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n"


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _prune(folder: Path, round_: int, keep: int) -> None:
    """Drop old checkpoints. Later rounds stay: they are damaged, or have just been written."""
    ours = [(number, path) for number, path in checkpoints_in(folder) if number <= round_]
    best = [entry for entry in ours if entry[1].name.endswith("-best")]
    ours = [entry for entry in ours if entry not in best]
    for number, path in ours[keep:] + best[1:]:
        # Hidden first, so that a kill cannot leave half a checkpoint under a good name.
        hidden = path.with_name(f".{number}.{secrets.token_hex(4)}.draft")
        with contextlib.suppress(FileNotFoundError):
            path.rename(hidden)
    oldest_kept = ours[:keep][-1][0] if ours else 0
    for draft in (folder / "checkpoints").glob(".*.draft"):
        number_text = draft.name.split(".")[1]
        if number_text.isdigit() and int(number_text) < oldest_kept:
            shutil.rmtree(draft, ignore_errors=True)

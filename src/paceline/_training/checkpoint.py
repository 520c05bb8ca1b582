"""The checkpoint format. docs/checkpoints.md describes it, and every release must read it.

checkpoints/000000042-epoch/
    model.safetensors      the bare module's state_dict
    training.safetensors   every other tensor, numbered
    checkpoint.json        the manifest, which says what those are
    SHA256SUMS
"""

import hashlib
import json
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from paceline._folder import checkpoint_path, checkpoints_in
from paceline._protocol.errors import UsageError
from paceline._protocol.job import Recipe
from paceline._protocol.jsonable import jsonable
from paceline._protocol.messages import SaveReason
from paceline._protocol.progress import Progress
from paceline._protocol.sums import Metrics
from paceline._training import trees

FORMAT = 1
MAX_MANIFEST_BYTES = 64 * 2**20

_MODEL, _TRAINING, _MANIFEST, _SUMS = (
    "model.safetensors",
    "training.safetensors",
    "checkpoint.json",
    "SHA256SUMS",
)
_PARTS = ("weights", "optimizers", "schedule", "state", "module_state", "random")
_SUMMED = (_MANIFEST, _MODEL, _TRAINING)


class Damaged(Exception):
    """The files are not what was written."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    reason: SaveReason
    recipe: Recipe
    progress: Progress
    history: tuple[Metrics, ...]
    # For each tensor of the tree: its key in the model file, or the dtype and shape of the bytes
    # that the training file holds under its number.
    tensors: tuple[str | tuple[str, tuple[int, ...]], ...]
    tree: Any


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint in host memory, which shares nothing with the running model."""

    manifest: Manifest
    model: dict[str, Tensor]
    training: dict[str, Tensor]


def snapshot(
    reason: SaveReason,
    recipe: Recipe,
    progress: Progress,
    history: tuple[Metrics, ...],
    parts: dict[str, Any],
    model: dict[str, Tensor],
) -> Snapshot:
    """A tensor of `parts` that is also in `model` is stored once."""

    def identity(tensor: Tensor) -> object:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    tree, tensors = trees.flatten(parts)
    keys = {identity(tensor): key for key, tensor in reversed(model.items())}
    homes: list[str | tuple[str, tuple[int, ...]]] = []
    training = {}
    for number, tensor in enumerate(tensors):
        if identity(tensor) in keys:
            homes.append(keys[identity(tensor)])
        else:
            homes.append((str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)))
            training[str(number)] = trees.as_bytes(_copy(tensor))
    manifest = Manifest(
        format=FORMAT,
        reason=reason,
        recipe=recipe,
        progress=progress,
        history=history,
        tensors=tuple(homes),
        tree=tree,
    )
    return Snapshot(manifest, {key: _copy(tensor) for key, tensor in model.items()}, training)


def write(snapshot: Snapshot, folder: Path, keep: int) -> Path:
    """The checkpoint appears whole or not at all. Raises `OSError`."""
    round_ = snapshot.manifest.progress.round
    path = checkpoint_path(folder, round_, snapshot.manifest.reason)
    draft = path.with_name(f".{round_}.{secrets.token_hex(4)}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.mkdir()
    try:
        _write_files(snapshot, draft)
        _publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _sync(path.parent)
    _prune(folder, round_, keep)
    return path


def read(path: Path, device: torch.device) -> tuple[Manifest, dict[str, Any]]:
    """Raises `Damaged`, or `UsageError` for a format from a later release."""
    try:
        _verify(path)
        raw = json.loads((path / _MANIFEST).read_bytes())
        if raw["format"] > FORMAT:
            raise UsageError(
                f"{path} has format {raw['format']}, and this Paceline reads up to {FORMAT}; "
                "upgrade Paceline"
            )
        manifest = msgspec.convert(raw, Manifest, strict=False)
        model, training = load_file(path / _MODEL), load_file(path / _TRAINING)
        tensors = [
            model[home].clone() if isinstance(home, str) else _typed(training[str(number)], *home)
            for number, home in enumerate(manifest.tensors)
        ]
        parts = trees.rebuild_parts(manifest.tree, tensors, device)
        return manifest, {name: parts[name] for name in _PARTS}
    except OSError as error:
        raise Damaged(f"{Path(error.filename or path).name}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise Damaged(f"it cannot be understood ({type(error).__name__}: {error})") from None


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()


def _typed(raw: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype) or raw.dtype != torch.uint8:
        raise TypeError(f"{name} is not a type of tensor")
    return (raw.clone().view(dtype) if raw.numel() else raw.new_empty(0, dtype=dtype)).view(shape)


def _write_files(snapshot: Snapshot, draft: Path) -> None:
    text = json.dumps(jsonable(snapshot.manifest))
    if len(text) > MAX_MANIFEST_BYTES:
        raise OSError(
            f"{_MANIFEST} would be over {MAX_MANIFEST_BYTES:,} bytes; use tensors in state"
        )
    (draft / _MANIFEST).write_text(text)
    try:
        save_file(snapshot.model, draft / _MODEL, metadata={"format": "pt"})
        save_file(snapshot.training, draft / _TRAINING)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    (draft / _SUMS).write_text("".join(_sum_line(draft / name) for name in _SUMMED))
    for name in (_MODEL, _TRAINING):
        shutil.copymode(draft / _MANIFEST, draft / name)
    for name in (*_SUMMED, _SUMS, ""):
        _sync(draft / name)


def _publish(draft: Path, path: Path) -> None:
    """Workers that lose their coordinator all write the same checkpoint, and the first stands."""
    try:
        draft.rename(path)
    except OSError:
        if not path.exists():
            raise
        try:
            _verify(path)
        except (OSError, Damaged):
            shutil.rmtree(path)
            draft.rename(path)


def _verify(path: Path) -> None:
    if (path / _MANIFEST).stat().st_size > MAX_MANIFEST_BYTES:
        raise Damaged(f"{_MANIFEST} is over the limit of {MAX_MANIFEST_BYTES:,} bytes")
    with (path / _SUMS).open(errors="replace") as sums:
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
    """Later rounds are left alone: they are damaged, or another worker has just written them."""
    ours = [(number, path) for number, path in checkpoints_in(folder) if number <= round_]
    for number, path in ours[keep:]:
        # Hidden first, so that a kill cannot leave half a checkpoint under a good name.
        doomed = path.with_name(f".{number}.{secrets.token_hex(4)}.draft")
        try:
            path.rename(doomed)
        except FileNotFoundError:
            continue
    oldest_kept = ours[:keep][-1][0] if ours else 0
    for draft in (folder / "checkpoints").glob(".*.draft"):
        number_text = draft.name.split(".")[1]
        if number_text.isdigit() and int(number_text) < oldest_kept:
            shutil.rmtree(draft, ignore_errors=True)

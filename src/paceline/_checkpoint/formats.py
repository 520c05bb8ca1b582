"""The checkpoint format, which every later release must read. See docs/reference/checkpoints.md.

checkpoints/000000042-epoch/
    model.safetensors      the bare module's state_dict
    training.safetensors   every other tensor, numbered
    checkpoint.json        the manifest, which says what those are
    SHA256SUMS
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from paceline import _trees
from paceline._protocol.errors import UsageError
from paceline._protocol.job import TrainingSpec
from paceline._protocol.messages import SaveReason
from paceline._protocol.progress import Progress
from paceline._protocol.records import jsonable
from paceline._protocol.sums import Metrics
from paceline._run_folder import checkpoints
from paceline._run_folder.checkpoints import MANIFEST, MAX_MANIFEST_BYTES, MODEL, TRAINING, Damaged

FORMAT = 2

_PARTS = ("weights", "optimizers", "schedule", "state", "module_state", "random")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """What `checkpoint.json` holds."""

    format: int
    reason: SaveReason
    spec: TrainingSpec = msgspec.field(name="recipe")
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
    spec: TrainingSpec,
    progress: Progress,
    history: tuple[Metrics, ...],
    parts: dict[str, Any],
    model: dict[str, Tensor],
) -> Snapshot:
    """Copy a checkpoint to host memory. A tensor of both `parts` and `model` is stored once."""

    def identity(tensor: Tensor) -> object:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    tree, tensors = _trees.flatten(parts)
    keys = {identity(tensor): key for key, tensor in reversed(model.items())}
    homes: list[str | tuple[str, tuple[int, ...]]] = []
    training = {}
    for number, tensor in enumerate(tensors):
        if identity(tensor) in keys:
            homes.append(keys[identity(tensor)])
        else:
            homes.append((str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)))
            training[str(number)] = _trees.as_bytes(_copy(tensor))
    manifest = Manifest(
        format=FORMAT,
        reason=reason,
        spec=spec,
        progress=progress,
        history=history,
        tensors=tuple(homes),
        tree=tree,
    )
    return Snapshot(manifest, {key: _copy(tensor) for key, tensor in model.items()}, training)


def write(snapshot: Snapshot, folder: Path, keep: int) -> Path:
    """The checkpoint appears whole or not at all. Raises `OSError`."""
    round_, reason = snapshot.manifest.progress.round, snapshot.manifest.reason
    with checkpoints.draft_folder(folder, round_, reason) as draft:
        write_files(snapshot, draft)
        return checkpoints.publish(draft, round_, reason, keep)


def read(path: Path, device: torch.device) -> tuple[Manifest, dict[str, Any]]:
    """Load a checkpoint. Raises `Damaged`, or `UsageError` for a later release's format."""
    with _checked(path):
        manifest = _parse(path)
        model, training = load_file(path / MODEL), load_file(path / TRAINING)
        tensors = [
            model[home].clone() if isinstance(home, str) else _typed(training[str(number)], *home)
            for number, home in enumerate(manifest.tensors)
        ]
        parts = _trees.rebuild_parts(manifest.tree, tensors, device)
        parts = {name: parts[name] for name in _PARTS}
        return _from_format_1(manifest, parts) if manifest.format == 1 else (manifest, parts)


def read_manifest(path: Path) -> Manifest:
    with _checked(path):
        return _parse(path)


def read_model(path: Path) -> dict[str, Tensor]:
    """The bare module's `state_dict`. Raises `Damaged`."""
    with _checked(path):
        return {key: tensor.clone() for key, tensor in load_file(path / MODEL).items()}


def _parse(path: Path) -> Manifest:
    raw = json.loads((path / MANIFEST).read_bytes())
    if raw["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {raw['format']}, and this Paceline reads up to {FORMAT}; "
            "upgrade Paceline"
        )
    return msgspec.convert(raw, Manifest, strict=False)


@contextlib.contextmanager
def _checked(path: Path) -> Iterator[None]:
    try:
        checkpoints.verify(path)
        yield
    except OSError as error:
        raise Damaged(f"{Path(error.filename or path).name}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise Damaged(f"it cannot be understood ({type(error).__name__}: {error})") from None


def _from_format_1(manifest: Manifest, parts: dict[str, Any]) -> tuple[Manifest, dict[str, Any]]:
    """Migrate format 1, where all workers have one batch size and an epoch is a whole pass."""
    effective_batch, size = manifest.spec.effective_batch, manifest.spec.data.size
    progress = replace(manifest.progress, effective_batch=effective_batch, size=size)
    schedule = parts["schedule"] | {
        "grain": effective_batch,
        "own_grain": effective_batch,
        "shape": None,
    }
    return replace(manifest, progress=progress), parts | {"schedule": schedule}


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()


def _typed(raw: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype) or raw.dtype != torch.uint8:
        raise TypeError(f"{name} is not a type of tensor")
    return (raw.clone().view(dtype) if raw.numel() else raw.new_empty(0, dtype=dtype)).view(shape)


def write_files(snapshot: Snapshot, draft: Path) -> None:
    text = json.dumps(jsonable(snapshot.manifest))
    if len(text) > MAX_MANIFEST_BYTES:
        raise OSError(
            f"{MANIFEST} would be over {MAX_MANIFEST_BYTES:,} bytes; use tensors in state"
        )
    (draft / MANIFEST).write_text(text)
    try:
        save_file(snapshot.model, draft / MODEL, metadata={"format": "pt"})
        save_file(snapshot.training, draft / TRAINING)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    checkpoints.write_sums(draft)
    for name in (MODEL, TRAINING):
        shutil.copymode(draft / MANIFEST, draft / name)

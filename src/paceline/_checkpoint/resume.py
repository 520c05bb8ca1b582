"""Finds the checkpoint to go on from, and loads it."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from paceline._checkpoint import formats
from paceline._checkpoint.storage import Store
from paceline._data import randomness
from paceline._protocol import run_length
from paceline._protocol.errors import UsageError
from paceline._protocol.job import Job, spec_differences
from paceline._protocol.progress import Progress
from paceline._run_folder.checkpoints import Damaged
from paceline._state.replica import Replica


@dataclass(frozen=True)
class Findings:
    notes: tuple[str, ...] = ()
    damage: tuple[str, ...] = ()


def resume(replica: Replica, job: Job, store: Store) -> Findings:
    """Load the newest sound checkpoint, if there is one."""
    damage = []
    for path in store.checkpoints(job.dir) if job.dir else ():
        try:
            with store.at_hand(path) as files:
                manifest, parts = formats.read(files, replica.weights.device)
        except Damaged as error:
            damage.append(f"checkpoint {path} is damaged: {error}")
            continue
        _check_same_job(job, manifest, path)
        replica.weights.check_fits(parts["weights"], f"the checkpoint {path}")
        replica.load(parts)
        randomness.load(parts["random"], replica.weights.device)
        progress = replica.progress = _reopened(manifest.progress, job)
        closed = progress.epoch + (progress.stage in ("closing", "done"))
        replica.history = manifest.history[:closed]
        where = f"in epoch {progress.epoch + 1}" if progress.stage != "done" else "at its end"
        notes = [f"resuming {where}, at step {progress.step:,}, from {path}"]
        if replica.schedule.prefer_the_scripts(parts["schedule"]):
            notes.append("the script's learning rates or schedule have changed, and now apply")
        if manifest.spec.data.order != job.spec.data.order and progress.used:
            notes.append(
                "the sampler draws another order than before, so the rest of this pass may miss "
                "or repeat samples; seed it to avoid that"
            )
        return Findings(
            notes=tuple(notes),
            damage=tuple(f"{text}; falling back to {path.name}" for text in damage),
        )
    if damage:
        raise UsageError(
            f"{'; '.join(damage)}. No sound one is left; to start afresh, choose another folder"
        )
    return Findings(notes=("there is no checkpoint to resume from, so the run starts fresh",))


def _check_same_job(job: Job, manifest: formats.Manifest, path: Path) -> None:
    them, progress = f"the checkpoint {path}", manifest.progress
    # The model is checked as it loads, since an edit between epochs may have changed its shape.
    saved = replace(manifest.spec, model=job.spec.model)
    for difference in spec_differences(job.spec, saved):
        raise UsageError(difference.explain("this script", them))
    if job.seed not in (None, progress.seed):
        raise UsageError(f"this script has seed={job.seed}, where {them} has seed={progress.seed}")
    if job.epochs is not None and progress.data_pass >= job.epochs:
        raise UsageError(
            f"this script has epochs={job.epochs}, but {them} is from epoch "
            f"{progress.data_pass + 1}"
        )


def _reopened(saved: Progress, job: Job) -> Progress:
    """A stopped run goes on where it was. One that ended does so if it is now to be longer."""
    progress = replace(saved, commit=0, primary=0, ranks=0, failures=0, stopped=False, cut=False)
    if run_length.at_max_steps(job, saved) and saved.stage != "training":
        return replace(progress, stopped=True, cut=saved.cut)
    if saved.cut:
        return replace(progress, stage="training")
    if saved.stage == "done" and run_length.has_another_epoch(job, saved):
        return replace(progress.next_epoch(), epoch_s=0.0)
    return progress

"""`Run`: what a training script sees."""

import contextlib
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline._api.assembly import assemble, facts
from paceline._api.epoch import Epoch
from paceline._api.launched import launched
from paceline._api.monitoring import Monitoring, merged
from paceline._checkpoint.resume import Findings, resume
from paceline._data import randomness
from paceline._data.source import DataSource
from paceline._monitor.sensors import Sensors
from paceline._protocol import messages as m
from paceline._protocol import run_length
from paceline._protocol.errors import Interrupted, UsageError
from paceline._protocol.progress import DONE, OVER, START, SyncPoint, closing, opening
from paceline._protocol.sums import Metrics, Rollup, rolled_up
from paceline._worker import signals
from paceline._worker.evaluation import Evaluator
from paceline._worker.loop import Loop, lookahead
from paceline._worker.meter import Meter
from paceline._worker.session import Release, Session


class Run(Monitoring):
    """Trains `model` together with whatever workers the launcher started, or alone.

    Args:
        model: Moved to `device`. All workers start from one worker's weights.
        optimizer: One or a list. Its state stays with each worker.
        data: A `DataLoader`, or a data set with `batch_size`. A map-style one is then shuffled.
        epochs: Passes over the data by the whole cohort.
        max_steps: End after so many of the cohort's steps. `epochs` may then be left out.
        epoch_steps: Cut each pass into epochs of so many steps.
        scheduler: One or a list, sized as for one device. `Run` steps it, and the script must not.
        scheduler_interval: Step it by optimizer steps (the default) or by epochs.
        scheduler_metric: The metric that `ReduceLROnPlateau` watches.
        accumulate: Batches for each optimizer step; see `Epoch.should_step`.
        seed: Fixes the order of the data. By default it follows torch's seed.
        state: Dicts, and objects with a `state_dict`, that travel with checkpoints and to joiners.
        rollup: For each metric that is not a mean: "sum", "max", "min" or "last".
        dir: The run folder. By default it is `runs/<script>-<time>`.
        resume: Go on from the folder's newest checkpoint.
        **settings: Any setting that `paceline run --help` lists. A flag wins over a keyword.
    """

    __module__ = "paceline"

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        data: Any,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        epoch_steps: int | None = None,
        batch_size: int | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        scheduler_metric: str | None = None,
        accumulate: int = 1,
        seed: int | None = None,
        state: Mapping[str, Any] | None = None,
        rollup: Mapping[str, Rollup] | None = None,
        dir: str | os.PathLike[str] | None = None,
        resume: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(rollup)
        self._seat, self._job, self._replica, self._source = assemble(
            model,
            optimizer,
            data,
            epochs=epochs,
            max_steps=max_steps,
            epoch_steps=epoch_steps,
            batch_size=batch_size,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            scheduler_metric=scheduler_metric,
            accumulate=accumulate,
            seed=seed,
            state=state,
            dir_=dir,
            resume=resume,
            settings=settings,
        )
        self._phase: Literal["new", "open", "closed"] = "new"
        self._cleanup = contextlib.ExitStack()
        self._epoch: Epoch | None = None
        self._epochs_asked = self._left_epochs = False
        self._place: SyncPoint = START  # Where the script is, while it is outside the batch loop.
        self._on_checkpoint: Callable[[Path], None] = lambda path: None
        self._logged = Meter({})  # Outside the batch loop.
        self._measured: Metrics = {}  # After the latest epoch, and not yet known to the cohort.
        metadata = facts(self._job, self._replica, self._source)
        self._told = [m.Describe(metadata=metadata)]  # Not yet sent.

    @property
    def rank(self) -> int:
        """This worker's id: stable, and from 0 in launch order."""
        return self._seat.rank

    @property
    def device(self) -> torch.device:
        return self._seat.device

    @property
    def world_size(self) -> int:
        """The number of workers, as of the last round."""
        return self._cohort("world_size").size

    @property
    def is_primary(self) -> bool:
        """True on one live worker, the fastest. That may change from one epoch to the next."""
        return self._cohort("is_primary").primary == self.rank

    @property
    def step(self) -> int:
        """The cohort's optimizer steps so far. Within a window it is an estimate."""
        return self._replica.progress.step + self._steps_ahead

    @property
    def progress(self) -> float:
        """The part of the run that is done, from 0 to 1."""
        return run_length.fraction(self._job, self._replica.progress, self._steps_ahead)

    @property
    def history(self) -> list[dict[str, float]]:
        """The cohort's metrics for each epoch so far."""
        history = [dict(metrics) for metrics in self._replica.history]
        if self._measured and history:
            history[-1] |= self._measured
        return history

    def __enter__(self) -> Self:
        if self._phase != "new":
            raise UsageError("a Run can be entered only once; make a new one")
        with self._cleanup as cleanup:
            self._open(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._cleanup.__exit__(kind, error, traceback)
            return
        with self._cleanup:
            self._observer.close()
            self._session.pulses.beat()
            self._session.stop |= self._place != DONE
            self._meet(OVER)

    def epochs(self) -> Iterator[Epoch]:
        """The epochs that are still to do. Leaving this loop ends the run for all workers."""
        self._require_open("epochs")
        if self._epochs_asked:
            raise UsageError("run.epochs() can be called only once")
        self._epochs_asked = True
        return self._epochs()

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """Record numbers or one-element tensors, to be averaged over the epoch's samples.

        A pair gives a value its own weight: `log(loss=(loss, tokens))` is a mean per token.
        """
        self._require_open("log")
        logged = merged(mapping, values)
        if self._loop.running:
            self._loop.meter.add(logged, self._loop.batch_samples)
            return
        self._catch_up_with_script()
        self._session.inbox.touch()
        if self._follows_an_epoch():
            self._logged.add(logged, 1)
            self._measured |= rolled_up(self._logged.take())
        else:
            self._loop.meter.add(logged, 1)

    def evaluate(
        self, fn: Callable[[Any, Any], Mapping[str, Any]], loader: Any
    ) -> dict[str, float]:
        """The mean of `fn(model, batch)` over all samples, with the batches dealt by speed.

        `fn` runs in eval mode without gradients, and returns each metric's mean for its batch,
        with a weight as in `log` if that is not the number of samples.
        Every worker that calls this gets the same result. After an epoch, the result joins that
        epoch's history, where a name that `log` already uses gets the prefix `val_`.
        """
        self._require_open("evaluate")
        if self._loop.running or self._evaluator.running:
            raise UsageError(
                "run.evaluate belongs between epochs, where all workers hold the same model; "
                "move it out of the batch loop. If that was left by `break` while a variable "
                "keeps its iterator, as in `bar = tqdm(enumerate(epoch))`, `del` the variable"
            )
        if not callable(fn):
            raise UsageError("run.evaluate takes a function and then the data: (score, loader)")
        self._catch_up_with_script()
        result = self._evaluator.evaluate(fn, self._validation_source(loader), self._place)
        if self._follows_an_epoch():
            taken = self._replica.progress.sums
            self._measured |= {f"val_{k}" if k in taken else k: v for k, v in result.items()}
        return dict(result)

    def checkpoint(self) -> None:
        """Ask for a checkpoint at the next commit, which comes after the present step."""
        self._require_open("checkpoint")
        self._session.save = True

    def stop(self) -> None:
        """End the run for all workers at the next commit, which comes after the present step."""
        self._require_open("stop")
        self._session.stop = True

    def _repr_html_(self) -> str | None:
        return self._seat.inline.html()

    def _describe(self, told: m.Describe) -> None:
        if self._phase == "open":
            self._session.describe(told)
        elif self._phase == "new":
            self._told.append(told)

    def _log_tag(self, values: Mapping[str, Any]) -> None:
        if self._phase == "open" and self._loop.running:
            self._loop.meter.add(values, self._loop.batch_samples)

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        seat, job, replica = self._seat, self._job, self._replica
        worker = seat.take()
        cleanup.push(lambda _kind, error, _traceback: seat.leave(error))
        resumes = job.resume and not seat.joiner
        found = resume(replica, job, seat.store(job.settings)) if resumes else Findings()
        standing = m.SessionState(
            progress=None if seat.joiner else replica.progress,
            history=replica.history,
            arrival=m.Arrival(awaits=START),
        )
        sensors = Sensors(lambda: seat.device.index if seat.device.type == "cuda" else None)
        hello = m.Hello(
            worker,
            job,
            standing,
            lookahead(self._source, job),
            notes=found.notes,
            damage=found.damage,
            hardware=sensors.hardware(),
            route=seat.route,
            script=seat.script_digest,
        )
        self._session = session = Session(replica, job, seat, seat.connector(hello), sensors)
        session.on_checkpoint = self._on_checkpoint
        rollups = ChainMap(self._rollups, launched.rollups)
        self._loop = Loop(job, replica, session, self._source, seat.rank, Meter(rollups))
        self._evaluator = Evaluator(replica, session, seat.rank, rollups)
        self._phase = "open"
        cleanup.enter_context(signals.notices(self._on_signal))
        cleanup.push(self._close)
        session.open()
        if not seat.alone:
            launched.run = self
        for told in (*self._told, *launched.told):
            session.describe(told)
        # The first worker keeps its streams, so that alone it draws what a plain loop would.
        if seat.rank or seat.joiner:
            progress = replica.progress
            randomness.reseed(
                randomness.seed_for("script", progress.seed, seat.rank, progress.round)
            )

    def _close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """The one way out, however the run ends."""
        session = self._session
        self._observer.close()
        self._phase = "closed"
        at_once = isinstance(error, KeyboardInterrupt | Interrupted) and not session.dismissal
        try:
            if error is not None and not at_once:
                session.crash(error)
        finally:
            session.close(patient=not at_once)
            self._loop.close()
            self._evaluator.close()
        if error is not None:
            self._seat.sign_off(session.folder)

    def _on_signal(self, signum: int) -> None:
        self._session.inbox.put(m.Leave(signum))
        self._seat.on_first_signal(signum)

    def _epochs(self) -> Iterator[Epoch]:
        index = -1
        self._replica.drop_repeated_edits(before=opening(0))
        while True:
            self._require_open("epochs")
            release = self._meet(opening(index + 1))
            assert isinstance(release, m.Proceed)
            if release.epoch is None:
                self._place = DONE
                return
            index, self._place = release.epoch, opening(release.epoch)
            self._epoch = Epoch(index, self._batches_in(index), self._loop)
            try:
                yield self._epoch
            except GeneratorExit:
                self._left_epochs = True
                # `next(run.epochs())` also ends up here, with that epoch still to be trained.
                if (
                    self._phase == "open"
                    and self._loop.latest_epoch == index
                    and not self._loop.running
                ):
                    self._session.unless_raising(sys._getframe().f_back, self._catch_up_with_script)
                raise

    def _validation_source(self, data: Any) -> DataSource:
        is_loader = isinstance(data, torch.utils.data.DataLoader)
        batch_size = None if is_loader else self._source.loader.batch_size or 1
        return DataSource(data, batch_size, "the validation data")

    def _batches_in(self, index: int) -> int | None:
        progress = self._replica.progress
        if progress.epoch < index:
            progress = progress.next_epoch()  # The epoch has opened without this worker.
        size = run_length.epoch_size(self._job, progress)
        return size and -(-size // self._job.spec.data.batch_size)

    def _meet(self, awaits: SyncPoint) -> Release:
        self._catch_up_with_script()
        if epoch := self._epoch:
            epoch._over = True
            if self._loop.latest_epoch != epoch.index:
                self._session.left_epoch = epoch.index
        measured, self._measured = self._measured, {}
        return self._session.meet(awaits, measured)

    def _catch_up_with_script(self) -> None:
        """The script is outside the batch loop, and may have left either loop early."""
        self._loop.leave()
        if self._epoch and self._place != DONE and self._loop.latest_epoch == self._epoch.index:
            self._place = closing(self._epoch.index)
        if self._left_epochs:
            self._left_epochs, self._session.stop = False, True
            self._meet(DONE)
            self._place = DONE

    def _is_between_epochs(self) -> bool:
        """After a batch loop: whether the cohort is still there too."""
        self._catch_up_with_script()
        return self._follows_an_epoch()

    def _follows_an_epoch(self) -> bool:
        progress = self._replica.progress
        return progress.stage == "closing" and progress.epoch >= 0 and self._place == progress.place

    @property
    def _steps_ahead(self) -> int:
        return 0 if self._phase == "new" else self._loop.steps_ahead

    def _cohort(self, name: str) -> m.Cohort:
        if self._phase == "new":
            raise UsageError(f"run.{name} is known only inside `with paceline.Run(...) as run:`")
        return self._session.cohort

    def _require_open(self, name: str) -> None:
        if self._phase != "open":
            raise UsageError(f"run.{name} works only inside `with paceline.Run(...) as run:`")

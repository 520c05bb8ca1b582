"""A simulated worker: a generator that follows the protocol as the real one does.

It yields a number to be busy for that long, or None to wait until something wakes it.
"""

from collections import deque
from dataclasses import replace

from paceline._protocol import messages as m
from paceline._protocol import session_state, spans
from paceline._protocol.progress import OVER, START, closing, opening, training
from paceline._protocol.sums import Sum

from simulator.oracle import Model
from simulator.scenario import first_progress


class Dismissed(Exception):
    pass


class SimWorker:
    def __init__(self, world, rank, pid, job, *, joiner):
        self.world, self.rank, self.script = world, rank, world.script
        self.job = job = self.script.job(self, job)
        world.oracle.effective_batches.add(self.job.spec.effective_batch)
        self.identity = m.Worker(rank, "sim", pid, gpu=world.script.gpu(self))
        self.model = self.module = Model({})
        self.progress = None if joiner else first_progress(job)
        self.history = ()
        self.state = 0
        self.session = m.SessionState(progress=self.progress, arrival=m.Arrival(awaits=START))
        self.link = None
        self.alive = True
        self.outcome = None  # The Finish or Dismiss that ended it.
        self.frozen_until = 0.0
        self.asleep = False
        self.inbox = deque()
        self.results = {}  # Of collectives, by exchange.
        self.meanwhile = lambda: None  # What its background thread does with a new result.
        self._answered = None
        self.epoch = -1
        self.is_primary = False
        self.steps = 0
        self.windows = []  # (epoch, steps, seconds) for each.
        self.saved = []  # (epoch, stage, state) for each checkpoint that it was asked for.
        self.evaluated = []  # How many batches it scored in each call.
        self._may_lead, self._led, self._led_s = 0, 0, 0.0
        self._staged = None
        self._left_epoch, self._stop, self._audit = None, False, False
        self.life = self._live()

    @property
    def now(self):
        return self.world.now

    def hello(self):
        return m.Hello(
            self.identity,
            self.job,
            self.session,
            self.script.lookahead,
            route=self.script.route(self),
        )

    def send(self, message):
        self.session = session_state.after(self.session, message)
        self.world.upload(self, message)

    def receive(self, message):
        self.session = session_state.after(self.session, message)
        if isinstance(message, m.Save) and message.at_once:
            self._save(message)
        elif not isinstance(message, m.Heartbeat | m.Welcome | m.CheckpointWritten):
            self.inbox.append(message)

    def _live(self):
        try:
            yield self.script.startup_s(self)
            self.world.connect(self)
            yield from self._obey()
            metrics = {}
            while (
                go := (yield from self._meet(opening(self.epoch + 1), metrics))
            ).epoch is not None:
                self.epoch = go.epoch
                metrics = yield from self._epoch()
            self.outcome = yield from self._meet(OVER)
        except Dismissed as dismissed:
            self.outcome = dismissed.args[0]

    def crash(self):
        self.meanwhile = lambda: None
        self.send(m.Crash("raised a simulated error"))
        while not isinstance(self.outcome, m.Dismiss | m.Finish):
            while not self.inbox:
                yield None
            self.outcome = self.inbox.popleft()
            if isinstance(self.outcome, m.Save):
                self._save(self.outcome)
        self.outcome = m.Dismiss(1, "its script raised")

    def _epoch(self):
        script = self.script
        yield script.top_s(self)
        if script.edits_at_top(self) and self.progress.place < training(self.epoch):
            self._edit("top")
        release = yield from self._meet(training(self.epoch))
        led = 0
        while isinstance(release, m.Window):
            release, led = yield from self._window(release, led)
        metrics = {}
        if script.evaluates(self):
            metrics = yield from self._evaluate()
        yield script.bottom_s(self)
        if script.edits_at_bottom(self):
            self._edit("bottom")
        self.state += self.is_primary
        return metrics if self.progress.place == closing(self.epoch) else {}

    def _edit(self, where):
        self.module = replace(self.module, edits=(*self.module.edits, (self.epoch, where)))

    def _window(self, window, led):
        assert self.progress.place == training(self.epoch), "a window for another epoch"
        effective_batch, began = self.job.spec.effective_batch, self.now
        assert window.steps and window.lease, "a window with nothing to do"
        self.world.oracle.dealt(window.lease, effective_batch)
        lease, void = self._read(window.lease)
        available = min(window.steps, spans.pieces(lease, effective_batch))
        assert led <= available, "a lead beyond the limit"
        steps, nan, left, step_s = led, False, False, self._led_s / (led or 1)
        while steps < available:
            yield self.script.step_s(self)
            steps += 1
            self.steps += 1
            nan |= self.script.makes_nan(self)
            left = self.script.breaks(self)
            self._stop |= self.script.stops(self)
            step_s = (self.now - began) / (steps - led)
            ends_s = self.now - began + step_s - step_s / max(window.pace, 2)
            late = window.deadline_s is not None and ends_s > window.deadline_s
            if left or self._stop or self.inbox or late:
                break
        if left or self._stop:
            self.world.oracle.cut_short.add(self.progress.data_pass)
            self.world.oracle.stopped |= self._stop
            self._left_epoch = self.epoch if left else self._left_epoch
        trained, busy_s = self._front(lease, steps), self.now - began + self._led_s * bool(led)
        self.windows.append((self.epoch, steps, busy_s))
        if not nan:
            self.module = self.module.trained_on(
                self.progress.data_pass, self.world.oracle.bits(trained)
            )
        size = float(spans.size(trained))
        work = m.WindowReport(
            trained=trained,
            steps=steps,
            void=void if steps == spans.pieces(lease, effective_batch) else (),
            busy_s=busy_s,
            step_s=step_s if steps else None,
            warm=self.steps > 1,
            sums={"one": Sum(size, size)},
            non_finite="weight" if nan else None,
            drift=self.script.drift(self),
            lr=self.script.lr(self),
        )
        awaits = closing(self.epoch) if left else training(self.epoch)
        unused = spans.cut(lease, spans.size(trained))[1]
        self._may_lead = (
            0 if left or self._stop else min(window.lead, spans.pieces(unused, effective_batch))
        )
        self._led = 0
        release = yield from self._arrive(awaits, work=work)
        self._may_lead, lead = 0, self._front(unused, self._led)
        kept = isinstance(release, m.Window) and self._front(release.lease, self._led) == lead
        return release, self._led if kept else 0

    def _front(self, lease, steps):
        return spans.cut(lease, steps * self.job.spec.effective_batch)[0]

    def _read(self, lease):
        """The lease up to the first end of a shard in it, and what that end makes void."""
        for at, (start, end) in enumerate(lease if self.script.shards else ()):
            shard = start // spans.STRIDE
            last = shard * spans.STRIDE + self.script.shards[shard]
            if last < end:
                held = lease[:at] + ((start, last),) * (start < last)
                return held, ((last, (shard + 1) * spans.STRIDE),)
        return lease, ()

    def _lead(self, command):
        """Train while the exchange runs. The samples reach the module with the next window."""
        most, self._may_lead, began = self._may_lead, 0, self.now
        self.meanwhile = lambda: self._answer(command)
        while self._led < most and not self.inbox:
            yield self.script.step_s(self)
            self._led += 1
            self.steps += 1
        self._led_s = self.now - began
        self.meanwhile = lambda: None

    def _evaluate(self):
        batches, key, scored = self.script.validation_batches, f"epoch {self.epoch}", 0
        self.send(m.EvalRequest(key, batches))
        while isinstance(reply := (yield from self._obey()), m.EvalChunk):
            chunk = range(reply.start, reply.end)
            yield len(chunk) * self.script.step_s(self)
            scored += len(chunk)
            sums = {"val": Sum(float(sum(batch**2 for batch in chunk)), float(len(chunk)))}
            self.send(m.EvalRequest(key, batches, done=reply.start, sums=sums))
        assert reply.metrics == {"val": sum(batch**2 for batch in range(batches)) / batches}
        self.evaluated.append(scored)
        return reply.metrics

    def _meet(self, awaits, metrics=None):
        edited = self.module != self.model
        changes = m.ScriptChanges(edited=edited, state_digest=self.state, metrics=metrics or {})
        return (yield from self._arrive(awaits, changes=changes))

    def _arrive(self, awaits, **news):
        digest, self._audit = hash(self.model) if self._audit else None, False
        news |= {"left_epoch": self._left_epoch, "stop": self._stop, "model_digest": digest}
        self.send(m.Arrival(awaits=awaits, **news))
        return (yield from self._obey())

    def _obey(self):
        while True:
            while not self.inbox:
                yield None
            match message := self.inbox.popleft():
                case m.Reduce() | m.Transfer():
                    yield from self._exchange(message)
                case m.Commit():
                    self._commit(message)
                case m.Save():
                    self._save(message)
                case m.Leave():
                    self.send(message)
                case m.Dismiss():
                    raise Dismissed(message)
                case m.EvalChunk() | m.EvalResult():
                    return message
                case m.Window() | m.Proceed() | m.Finish():
                    self.is_primary = message.cohort.primary == self.rank
                    if isinstance(message, m.Window):
                        self.module = self.model
                    assert self.module.samples == self.model.samples, (
                        "it is not the committed model"
                    )
                    return message

    def _exchange(self, command):
        def superseded():
            return any(not isinstance(item, m.Leave | m.EndWindow) for item in self.inbox)

        self._staged = None
        if superseded():
            return
        self.world.collectives.enter(self, command)
        reduces = isinstance(command, m.Reduce) and command.weight
        if reduces and self._may_lead:
            yield from self._lead(command)
        elif not reduces and getattr(command, "source", None) != command.group.index:
            self._led = 0
        while self._answered != command.exchange and not superseded():
            if not self._answer(command):
                yield None

    def _answer(self, command):
        if command.exchange not in self.results:
            return False
        self._answered = command.exchange
        result = self.results.pop(command.exchange)
        if isinstance(result, m.PeerUnreachable):
            self.send(result)
        elif isinstance(result, str):
            self.send(m.ExchangeFailed(command.exchange, result))
        else:
            self._staged = result
            self.send(m.Prepared(command.exchange))
        return True

    def _commit(self, commit):
        if commit.action == "apply":
            self.model, self.state = self._staged(self.model, self.state)
        elif commit.action == "adopt":
            self.model = self.module
        self.module, self._staged, self._audit = self.model, None, commit.audit
        self.progress = commit.progress
        self.history = self.history[: commit.history_from] + commit.history
        self.world.oracle.committed(self.progress, self.model)

    def _save(self, save):
        error = "No space left on device" if self.script.cannot_save(self) else None
        error = error if self.progress else "it has not taken in the run's model"
        held = self.progress or first_progress(self.job)
        saved = m.Saved(save.request, held.round, save.reason, "path", error)
        self.saved.append((held.epoch, held.stage, self.state))
        self.world.later(self.script.save_s(self), self.send, saved, owner=self)

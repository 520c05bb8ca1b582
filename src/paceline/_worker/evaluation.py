"""The worker's side of `Run.evaluate`."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader

from paceline._data import randomness
from paceline._data.source import DataSource, Feed
from paceline._introspection import call_site
from paceline._protocol.errors import UsageError
from paceline._protocol.job import DataSpec
from paceline._protocol.messages import EvalChunk, EvalRequest, EvalResult
from paceline._protocol.progress import SyncPoint
from paceline._protocol.spans import STRIDE, Span
from paceline._protocol.sums import Metrics, Rollup
from paceline._state.replica import Replica
from paceline._worker.meter import Meter
from paceline._worker.session import Session

Score = Callable[[Any, Any], Mapping[str, Any]]

_PERSISTENT_LOADERS_KEPT = 4


class Evaluator:
    def __init__(
        self, replica: Replica, session: Session, rank: int, rollups: Mapping[str, Rollup]
    ) -> None:
        self._rollups = rollups
        self.running = False
        self._replica = replica
        self._session = session
        self._rank = rank
        self._feeds: dict[DataLoader[Any], Feed] = {}
        self._place: SyncPoint | None = None
        self._calls: Counter[str] = Counter()  # At that place.

    def evaluate(self, score: Score, source: DataSource, place: SyncPoint) -> Metrics:
        data = source.data
        key = self._name_call(score, data, place)
        model, progress = self._replica.model, self._replica.progress
        feed = self._feed_for(source)
        own_seed = randomness.seed_for("validating", progress.seed, self._rank, progress.round)
        feed.begin(None, progress.seed, own_seed)
        modes = [(module, module.training) for module in model.modules()]
        self.running = True
        model.eval()
        try:
            with torch.no_grad():
                return self._work_through(score, feed, data, key)
        finally:
            self.running = False
            model.train(modes[0][1])
            for module, mode in modes:
                module.training = mode
            feed.rest()

    def close(self) -> None:
        while self._feeds:
            self._feeds.popitem()[1].close()

    def _work_through(self, score: Score, feed: Feed, data: DataSpec, key: str) -> Metrics:
        meter = Meter(self._rollups)
        # A stream is dealt by whole shards, which saves reading past other workers' batches.
        ask = EvalRequest(key, data.shards if data.stream else data.size, data.batch_size)
        reply = self._session.ask(ask)
        while isinstance(reply, EvalChunk):
            shards = ((at * STRIDE, (at + 1) * STRIDE) for at in range(reply.start, reply.end))
            for span in shards if data.stream else [(reply.start, reply.end)]:
                self._score(score, feed, span, meter)
            reply = self._session.ask(replace(ask, done=reply.start, sums=meter.take()))
        assert isinstance(reply, EvalResult)
        return reply.metrics

    def _score(self, score: Score, feed: Feed, span: Span, meter: Meter) -> None:
        feed.plan((span,), settled=(span,))  # No batch is asked for twice, so none need be kept.
        while feed.has_more():
            batch, _, samples = feed.next()
            values = score(self._replica.model, batch)
            if not isinstance(values, Mapping):
                raise UsageError(
                    f"the function given to evaluate returned a {type(values).__name__}, but "
                    'must return a mapping, such as {"val_loss": loss}'
                )
            meter.add(values, samples)
            self._session.attend()

    def _name_call(self, score: Score, data: DataSpec, place: SyncPoint) -> str:
        """A name that is the same on all workers that make this call, and on no other call.

        Counting calls would not do, because some may be made by the primary alone.
        """
        if place != self._place:
            self._place, self._calls = place, Counter()
        weights = self._replica.weights
        site = call_site()
        edits = weights.module_digest() if weights.edited() else None
        # Should processors round the probe differently, all that is lost is the sharing.
        content: tuple[object, ...] = (
            [f"{value:.2g}" for value in data.fingerprint],
            data.size,
            data.source,
            data.order,
        )
        if data.drop_last or data.unit == "batch":
            content += (data.batch_size,)
        call = repr((place, site, getattr(score, "__qualname__", None), content, edits))
        self._calls[call] += 1
        return hashlib.sha256(f"{call}{self._calls[call]}".encode()).hexdigest()[:32]

    def _feed_for(self, source: DataSource) -> Feed:
        loader = source.loader
        feed = self._feeds.pop(loader, None)
        feed = feed or source.feed(self._replica.weights.device, self._session.attend)
        if loader.persistent_workers and not source.data.source:
            self._feeds[loader] = feed
        if len(self._feeds) > _PERSISTENT_LOADERS_KEPT:
            self._feeds.pop(next(iter(self._feeds))).close()
        return feed

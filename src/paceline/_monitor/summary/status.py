"""Where a run stands: the head of the page, and the answer of `paceline status`."""

import json
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert

from paceline._monitor.summary.bottleneck import bottleneck
from paceline._monitor.summary.summary import Summary
from paceline._protocol.errors import FAILED_STATUS, USAGE_STATUS
from paceline._protocol.records import Unit
from paceline._protocol.sums import Metrics
from paceline._protocol.telemetry import Resources, Slice

# "vanished": its processes are gone, and left no word of why.
Phase = Literal["starting", "training", "completed", "interrupted", "failed", "vanished"]


class Member(Struct, frozen=True, kw_only=True, omit_defaults=True):
    rank: int
    host: str
    device: str
    state: Literal["present", "lost", "silent", "stuck", "left"]
    samples: int
    share: float | None = None  # Of all samples so far.
    speed: float | None = None  # Samples a second of late, while it is busy.
    idle_s: float
    idle_share: float | None = None
    spent: Slice = {}
    resources: Resources = Resources()


class Status(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`paceline status --json` prints this, so its fields are public."""

    name: str
    phase: Phase
    reason: str | None = None  # Why it ended.
    progress: float | None = None  # From 0 to 1.
    epoch: int  # Those that are over.
    epochs: int | None = None
    step: int
    unit: Unit  # What `samples`, `speed` and `throughput` count.
    throughput: float | None = None
    elapsed_s: float
    eta_s: float | None = None
    updated: float | None = None  # The Unix time of the latest record.
    metrics: Metrics
    bottleneck: str
    checkpoint: str | None = None
    members: tuple[Member, ...]


def status_of(story: Summary, *, live: bool) -> Status:
    pace, crew, phase = story.pace, story.crew, _phase(story, live)
    members = (
        Member(
            rank=rank,
            host=tally.worker.host,
            device=tally.worker.device,
            state=tally.gone or "present",
            samples=tally.samples,
            share=tally.samples / crew.samples if crew.samples else None,
            speed=tally.speed,
            idle_s=tally.idle_s,
            idle_share=tally.idle_s / tally.present_s if tally.present_s else None,
            spent=dict(tally.spent),
            resources=tally.resources,
        )
        for rank, tally in sorted(crew.tallies.items())
    )
    return Status(
        name=Path(story.folder).name if story.folder else "run",
        phase=phase,
        reason=story.ended.reason if story.ended else None,
        progress=pace.progress,
        epoch=pace.epoch,
        epochs=pace.epochs,
        step=story.step,
        unit=story.unit,
        throughput=pace.rate,
        elapsed_s=story.now,
        eta_s=pace.eta_s if phase == "training" else None,
        updated=story.unix_time(story.now) if story.launches else None,
        metrics=story.latest,
        bottleneck=bottleneck(story),
        checkpoint=story.checkpoint.path if story.checkpoint else None,
        members=tuple(members),
    )


def read_status(text: str) -> Status:
    """From the JSON that a live run answers with."""
    return convert(json.loads(text), Status, strict=False)


def _phase(story: Summary, live: bool) -> Phase:
    if story.ended is None:
        return "vanished" if not live else "training" if story.started else "starting"
    if story.ended.status == 0:
        return "completed"
    return "failed" if story.ended.status in (FAILED_STATUS, USAGE_STATUS) else "interrupted"

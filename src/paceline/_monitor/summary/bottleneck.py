"""One sentence on what holds a run back."""

from paceline._monitor.summary.summary import Summary
from paceline._monitor.summary.workers import Tally
from paceline._protocol.telemetry import ACTIVITIES, Activity, Slice

_NOTABLE = 0.1  # Of the workers' time.
_BUSY_GPU_PCT = 60.0
_DOING: dict[Activity, str] = {
    "training": "training",
    "data": "waiting for data",
    "peers": "waiting too",
    "exchange": "exchanging",
    "evaluating": "evaluating",
    "script": "in the script's code between epochs",
}


def bottleneck(story: Summary) -> str:
    """For a live run it goes by the last half minute or so, and for an ended one by all of it."""
    tallies = list(story.crew.tallies.values()) if story.ended else story.crew.present()
    spent = {t.worker.rank: t.spent if story.ended else t.recently_spent for t in tallies}
    total_s = sum(sum(each.values()) for each in spent.values())
    if not total_s:
        return "Nothing has been timed yet." if not story.ended else "Nothing was timed."
    if story.unit == "step":
        return _of_a_plain_loop(story, tallies)

    def part(tally: Tally, activity: Activity) -> float:
        own: Slice = spent[tally.worker.rank]
        return own.get(activity, 0.0) / (sum(own.values()) or 1.0)

    tallies = [tally for tally in tallies if spent[tally.worker.rank]]
    shares = {a: sum(each.get(a, 0.0) for each in spent.values()) / total_s for a in ACTIVITIES}
    worst = max((a for a in ACTIVITIES if a != "training"), key=shares.__getitem__)
    of_the_time = f"{shares[worst]:.0%} of the time"
    if shares[worst] < _NOTABLE:
        return f"Compute is the bottleneck: {shares['training']:.0%} of the time goes to training."
    if worst == "data":
        hungry = max(tallies, key=lambda tally: part(tally, "data"))
        return (
            f"Loading data is the bottleneck: {hungry.worker} waits for batches "
            f"{part(hungry, 'data'):.0%} of its time."
        )
    if worst == "peers":
        slow = min(tallies, key=lambda tally: part(tally, "peers"))
        doing = max(ACTIVITIES, key=lambda activity: part(slow, activity))
        return (
            f"Waiting for peers is the bottleneck: it takes {of_the_time}, and {slow.worker} "
            f"waits least, because it is mostly {_DOING[doing]}."
        )
    what = {
        # A worker that is alone sends nothing, but still checks, copies and saves its weights.
        "exchange": "Exchanging weights" if len(tallies) > 1 else "Committing weights",
        "evaluating": "Evaluation",
        "script": "The script's code between epochs",
    }
    return f"{what[worst]} is the bottleneck: it takes {of_the_time}."


def _of_a_plain_loop(story: Summary, tallies: list[Tally]) -> str:
    """A `Monitor` does not see the loop wait, so all it has to go by is the GPU."""
    known = story.epochs[-1].resources if story.ended and story.epochs else tallies[0].resources
    if known.gpu_pct is None:
        return "The bottleneck is not known: a Monitor does not see what the loop waits for."
    if known.gpu_pct >= _BUSY_GPU_PCT:
        return f"The GPU is the bottleneck: it is busy {known.gpu_pct:.0f}% of the time."
    return f"Data or Python is the bottleneck: the GPU is busy {known.gpu_pct:.0f}% of the time."

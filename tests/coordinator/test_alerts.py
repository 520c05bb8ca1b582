from paceline._coordinator.outbox import MAX_OPEN_ALERTS, Outbox
from paceline._protocol.records import Alert


def test_repeats_within_ten_seconds_collapse_with_a_true_count():
    out = Outbox(0)
    for at in range(25):
        out.set_time(at)
        out.alert("rejected", f"at {at}", 1)
    out.set_time(100)
    out.flush_alerts()

    assert [(alert.text, alert.count) for alert in out.take()] == [
        ("at 0", 1),
        ("at 9", 9),
        ("at 10", 1),
        ("at 19", 9),
        ("at 20", 1),
        ("at 24", 4),
    ]


def test_other_ranks_and_kinds_do_not_collapse():
    out, distinct = Outbox(0), [Alert("lost", "", 0), Alert("lost", "", 1), Alert("stall", "", 1)]
    for alert in distinct:
        out.alert(alert.kind, alert.text, alert.rank)

    assert out.take() == distinct


def test_a_storm_is_bounded_and_says_so():
    out = Outbox(0)
    for rank in range(1000):
        out.alert("lost", "gone", rank)
    out.set_time(10)
    out.flush_alerts()
    emitted = out.take()

    assert len(emitted) == MAX_OPEN_ALERTS + 2
    assert emitted[-1].kind == "overflow"
    assert sum(alert.count for alert in emitted) == 1000

from paceline._coordinator.alerts import MAX_OPEN, Alerts
from paceline._protocol.records import Alert


def test_repeats_within_ten_seconds_collapse_with_a_true_count():
    alerts = Alerts()
    emitted = [a for at in range(25) for a in alerts.add(Alert("rejected", f"at {at}", 1), at)]
    emitted += alerts.due(100)

    assert [(alert.text, alert.count) for alert in emitted] == [
        ("at 0", 1),
        ("at 9", 9),
        ("at 10", 1),
        ("at 19", 9),
        ("at 20", 1),
        ("at 24", 4),
    ]


def test_other_ranks_and_kinds_do_not_collapse():
    alerts, distinct = Alerts(), [Alert("lost", "", 0), Alert("lost", "", 1), Alert("stall", "", 1)]

    assert [out for alert in distinct for out in alerts.add(alert, 0)] == distinct


def test_a_storm_is_bounded_and_says_so():
    alerts = Alerts()
    emitted = [a for rank in range(1000) for a in alerts.add(Alert("lost", "gone", rank), 0)]
    emitted += alerts.due(10)

    assert len(emitted) == MAX_OPEN + 2
    assert emitted[-1].kind == "overflow"
    assert sum(alert.count for alert in emitted) == 1000

import json

import pytest

from paceline._monitor.log import RecordLog
from paceline._monitor.terminal import Terminal, format_duration
from paceline._protocol import records as r
from paceline._protocol.messages import Worker


def test_the_log_is_strict_json_and_bounded(tmp_path):
    log = RecordLog(tmp_path, max_bytes=2000)
    for epoch in range(200):
        log.write(r.Epoch(epoch=epoch, duration_s=1, metrics={"x": float("nan")}, samples=1))
    log.close()

    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files] == ["records.1.jsonl", "records.jsonl"]
    for file in files:
        lines = file.read_text().splitlines()
        first, *rest = (json.loads(line, parse_constant=pytest.fail) for line in lines)
        assert first == {"type": "format", "version": 1} and file.stat().st_size < 2200
    assert (rest[-1]["epoch"], rest[-1]["metrics"]) == (199, {"x": "nan"})


def test_a_torn_line_does_not_take_the_next_with_it(tmp_path):
    (tmp_path / "records.jsonl").write_text('{"type": "rou')
    log = RecordLog(tmp_path)
    log.write(r.Note("whole"))
    log.close()

    assert json.loads(log.path.read_text().splitlines()[1])["text"] == "whole"


def test_the_terminal_gives_eta_shares_and_idle_time(capsys):
    workers = (Worker(0, "box", 1, "cuda:0"), Worker(1, "box", 2, "cpu"))
    shares = (r.Share(0, 750, 12.0, 0.0), r.Share(1, 250, 9.0, 0.0))
    terminal = Terminal()
    for record in [
        *map(r.Entered, workers),
        r.Started(workers=workers, epochs=100, samples=1000),
        r.Round(round=1, epoch=6, step=1, trained=0, duration_s=12.0, shares=shares, metrics={}),
        r.Epoch(epoch=6, duration_s=12.3, metrics={"loss": 0.42129}, samples=1000),
        r.Alert("lost", "rank 1 on \x1b]0;box\x07 is gone", 1, count=3),
        r.Ended(0, "training completed"),
    ]:
        terminal.show(record)

    out, err = capsys.readouterr()
    assert out.splitlines()[1] == "epoch   7/100  loss=0.4213  [12.3s  ETA 19m 04s]"
    assert out.splitlines()[-1].split() == ["1", "cpu", "250", "25.0%", "3.0s", "(25%)"]
    assert err == "paceline: warning: rank 1 on \\x1b]0;box\\x07 is gone (3 more times)\n"


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.0123, "12ms"), (0.9999, "1.0s"), (59.99, "1m 00s"), (3599.9, "1h 00m"), (9e5, "250h 00m")],
)
def test_durations(seconds, text):
    assert format_duration(seconds) == text

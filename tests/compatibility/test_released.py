"""Programs written for a release keep working, and what a release stored still opens."""

import json
import shutil
import time
import urllib.request
from pathlib import Path

import pytest
import torch

import paceline

from compatibility.surface import RELEASED, surface
from support.cli import paceline_command

STORED = Path(__file__).parent.parent / "formats/run-folder-1"


@pytest.fixture
def stored():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


@pytest.fixture
def in_utc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


def test_no_public_name_argument_flag_or_stored_field_has_gone():
    assert sorted(set(RELEASED.read_text().splitlines()) - surface()) == []


@pytest.mark.parametrize(("route", "kind"), [("/", "text/html"), ("/events", "text/event-stream")])
def test_no_route_has_gone(route, kind, capsys):
    with paceline.Monitor(dashboard=0, save=False):
        printed = "".join(capsys.readouterr())
        url = next(word for word in printed.split() if word.startswith("http://"))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url.rstrip("/") + route, timeout=60) as response:
            assert response.headers.get_content_type() == kind


def test_a_stored_run_reports_what_its_release_did(stored, in_utc, capsys):
    assert paceline_command("status", "run", "--json") == 0
    status = json.loads(capsys.readouterr().out)
    assert paceline_command("report", "run", "--csv", "epochs.csv", "--log", "log.txt") == 0
    assert paceline_command("report", "run") == 0

    then = json.loads(Path("exports/status.json").read_text())
    members, members_then = status.pop("members"), then.pop("members")
    del then["bottleneck"]  # Its wording may improve.
    assert {name: status[name] for name in then} == then
    assert all(a.items() >= b.items() for a, b in zip(members, members_then, strict=True))
    for name in ("epochs.csv", "log.txt"):
        assert Path(name).read_text() == Path("exports", name).read_text()
    assert "BatchNorm1d" in Path("run/report.html").read_text()
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 3])
def test_a_stored_run_resumes_in_mid_epoch_and_trains_each_sample_once(stored, jobs, workers):
    job = jobs.run(workers, "--resume", "train.py").finish()

    result = torch.load("result.pt")
    assert "at step 64" in job.out + job.err and "warning" not in job.err
    assert (result["seen"][0] > 0).all() and not result["seen"][1].any()
    assert result["history"][0]["loss"] == 0.6080314975231886 and len(result["history"]) == 3
    assert result["epochs_ended"] == 3 and result["lr"] == pytest.approx(0, abs=1e-9)
    assert paceline_command("report", "run", "--csv", "epochs.csv") == 0
    assert [row[0] for row in Path("epochs.csv").read_text().splitlines()[1:]] == ["1", "2", "3"]

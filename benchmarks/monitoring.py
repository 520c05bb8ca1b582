"""What monitoring costs: CPU time in a real run, and size, memory and load time in a simulated one.

python benchmarks/monitoring.py [cost | scale]
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

import psutil

from paceline._monitor.recorder import Recorder

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support.simulated_records import simulated_run  # noqa: E402

MEASURED_S = 60
WORKERS, RECORDS = 64, 1_000_000


def cost(folder):
    """An upper bound: all that the launcher and the coordinator do counts as monitoring."""
    command = [sys.executable, "-m", "paceline", "run", "--devices", "cpu,cpu", "--dir", folder]
    command += ["--dashboard", "0", HERE / "monitoring_worker.py", str(MEASURED_S)]
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    lines = iter(launcher.stdout)
    url = next(found[1] for line in lines if (found := re.search(r"dashboard at (\S+)", line)))
    updates = []
    watcher = threading.Thread(
        target=lambda: updates.extend(urllib.request.urlopen(f"{url}events")), daemon=True
    )
    watcher.start()
    next(line for line in lines if "measuring" in line)
    parent = psutil.Process(launcher.pid)
    others = [parent, *(p for p in parent.children() if "server" in " ".join(p.cmdline()))]
    before_s = sum(sum(process.cpu_times()[:2]) for process in others)
    reports = [json.loads(line.split(" ", 1)[1]) for line in _next_two_with(lines, "monitoring_s")]
    outside_s = sum(sum(process.cpu_times()[:2]) for process in others) - before_s
    launcher.communicate()
    watcher.join()

    inside_s = sum(report["monitoring_s"] for report in reports)
    total_s = outside_s + sum(report["total_s"] for report in reports)
    count = sum(line.startswith(b"data:") for line in updates)
    print(f"{total_s:.1f} s of CPU time, with {count} updates sent to one client")
    print(f"  launcher and coordinator, whole: {outside_s / total_s:.2%}")
    print(f"  workers' telemetry and run.log:  {inside_s / total_s:.2%}")
    print(f"  together:                        {(inside_s + outside_s) / total_s:.2%}")


def scale(folder):
    rounds = RECORDS // WORKERS
    recorder, memory, clock = Recorder(folder), [], [0.0]
    with mock.patch("time.time", lambda: clock[0]):
        for count, (now, record) in enumerate(simulated_run(WORKERS, rounds, spike_at=rounds // 3)):
            clock[0] = now
            if count % (RECORDS // 10) == 0:
                memory.append(psutil.Process().memory_info().rss // 2**20)
            recorder.add(record)
        recorder.close()
    assert not list(recorder.take_alerts())
    written = (folder / "report.html").stat().st_size
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "paceline", "report", folder], check=True)
    rebuilt_s = time.perf_counter() - began
    report = folder / "report.html"
    data = json.loads(re.search(r'id="data"[^>]*>([^<]*)', report.read_text())[1])
    (loss,) = (t for t in data["tracks"] if (t["scope"], t["name"]) == ("rank:0", "loss"))
    highest = max(item[3] for item in loss["items"] if len(item) > 2)

    print(f"simulated: {WORKERS} workers, {count + 1:,} records")
    print(f"  memory after each tenth, in MiB: {memory}")
    print(f"  log: {sum(path.stat().st_size for path in folder.glob('*.jsonl')) / 1e6:.0f} MB")
    print(f"  report: {written / 1e6:.2f} MB; rebuilt in {rebuilt_s:.1f} s")
    print(f"  a one-round spike of 1000 among {len(loss['items'])} points reads {highest:g}")
    print(f"  opens in {', '.join(f'{s:.2f}' for s in _open_times(report))} s")


def _open_times(report):
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        for _ in range(3):
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=flags
            )
            page = browser.new_page(viewport={"width": 1400, "height": 1600})
            began = time.perf_counter()
            page.goto(report.as_uri())
            page.wait_for_selector("body[data-ready=true]")
            yield time.perf_counter() - began
            browser.close()


def _next_two_with(lines, word):
    return [next(line for line in lines if word in line) for _ in range(2)]


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cost", "scale"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"cost": cost, "scale": scale}[part](Path(scratch))

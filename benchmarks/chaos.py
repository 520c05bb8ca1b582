"""Kill and freeze the workers of one run over and over, and see what that costs.

Ranks 1 and 2 get a signal at random moments and are restarted by --max-restarts. Rank 0 gets none:
its pauses are timed, and it is watched for leaks along with the coordinator and the launcher.
The workers' steps are simulated by sleeping.
"""

import argparse
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

WORKER = Path(__file__).with_name("chaos_worker.py").resolve()
HEARTBEAT_TIMEOUT_S = 3
TIMEOUT_S = 120
WARM_UP_FAULTS = 5

Usage = dict[str, tuple[int, int, float]]  # Threads, descriptors and MiB, by process.


class RunFollower:
    """Follows the run through its record stream."""

    def __init__(self, folder: Path, launcher: subprocess.Popen[bytes]) -> None:
        self.pids: dict[int, int] = {}
        self._launcher = launcher
        self._log = folder / "run/records.jsonl"
        self._read_bytes = 0

    def wait_until_all_train(self, without: int | None = None) -> None:
        """Wait for a commit with work from three processes, none of which is `without`."""
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline and self._launcher.poll() is None:
            for record in self._new_records():
                if record["type"] == "entered":
                    self.pids[record["worker"]["rank"]] = record["worker"]["pid"]
                whole = record["type"] == "round" and len(record["shares"]) == 3
                if whole and without not in self.pids.values():
                    return
            time.sleep(0.02)
        sys.exit("the cohort did not become whole again")

    def usage(self) -> Usage:
        launcher = psutil.Process(self._launcher.pid)
        coordinator = next(p for p in launcher.children() if "server" in p.cmdline()[-1])
        watched = {
            "rank 0": psutil.Process(self.pids[0]),
            "coordinator": coordinator,
            "launcher": launcher,
        }
        return {
            name: (p.num_threads(), p.num_fds(), p.memory_info().rss / 2**20)
            for name, p in watched.items()
        }

    def _new_records(self) -> list[dict[str, Any]]:
        if not self._log.exists():
            return []
        with self._log.open("rb") as log:
            log.seek(self._read_bytes)
            lines = [line for line in log if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        return [json.loads(line) for line in lines]


def inject_faults(
    follower: RunFollower, faults: list[signal.Signals], rng: random.Random
) -> tuple[list[float], list[Usage]]:
    """Send the signals. Returns when each was sent and the last was over, and the usages."""
    moments, usages = [], []
    follower.wait_until_all_train()
    for fault in faults:
        time.sleep(rng.uniform(0, 1))
        victim = follower.pids[rng.choice([1, 2])]
        moments.append(time.time())
        psutil.Process(victim).send_signal(fault)
        follower.wait_until_all_train(without=victim)
        usages.append(follower.usage())
    return [*moments, time.time()], usages


def report(
    folder: Path, faults: list[signal.Signals], moments: list[float], usages: list[Usage]
) -> bool:
    counts = json.loads((folder / "counts.json").read_text())
    print("{samples:,} samples: {lost} lost, {repeated} repeated\n".format(**counts))

    batch_times = list(
        itertools.pairwise(map(float, (folder / "batch-times-0").read_text().split()))
    )
    print(
        "| Fault | Count | Longest gap between rank 0's batches until the rejoin: median | worst |"
    )
    print("|---|---|---|---|")
    for kind in sorted(set(faults)):
        # A gap can begin just before the fault that causes it, so it goes by where it ends.
        gaps = [
            max(end - start for start, end in batch_times if injected < end <= over)
            for fault, (injected, over) in zip(faults, itertools.pairwise(moments), strict=True)
            if fault == kind
        ]
        print(
            f"| {kind.name} | {len(gaps)} | {statistics.median(gaps):.2f} s | {max(gaps):.2f} s |"
        )

    warm = usages[min(WARM_UP_FAULTS, len(usages) - 1) :]
    tenth = max(1, len(warm) // 10)
    print("\n| Median of the first tenth, then the last | Threads | Descriptors | Resident MiB |")
    print("|---|---|---|---|")
    for name in usages[0]:
        early, late = (
            [statistics.median(usage[name][column] for usage in part) for column in range(3)]
            for part in (warm[:tenth], warm[-tenth:])
        )
        cells = (f"{a:.0f}, {b:.0f}" for a, b in zip(early, late, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")
    return counts["lost"] == counts["repeated"] == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--freezes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    faults = [signal.SIGKILL] * args.kills + [signal.SIGSTOP] * args.freezes
    rng.shuffle(faults)

    with tempfile.TemporaryDirectory() as scratch, (Path(scratch) / "stderr").open("w") as stderr:
        folder = Path(scratch)
        command = [sys.executable, "-m", "paceline", "run", "--quiet", "--dir=run"]
        command += ["--devices=cpu,cpu,cpu", f"--max-restarts={len(faults)}"]
        command += [f"--heartbeat-timeout={HEARTBEAT_TIMEOUT_S}"]
        command += [str(WORKER), str(2 + len(faults) // 2)]
        launcher = subprocess.Popen(command, cwd=folder, stderr=stderr)
        try:
            moments, usages = inject_faults(RunFollower(folder, launcher), faults, rng)
            (folder / "faults-over").touch()
            launcher.wait(10 * TIMEOUT_S)
        finally:
            launcher.kill()
            if launcher.wait():
                print((folder / "stderr").read_text(), file=sys.stderr)
        sys.exit(launcher.returncode or not report(folder, faults, moments, usages))


if __name__ == "__main__":
    main()

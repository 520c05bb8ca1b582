"""Race Paceline against one device and DDP on Fashion-MNIST, with one worker made slower.

Each worker has one CPU thread. Contestants take turns within each seed, and every ratio is taken
within its seed, because a shared machine's speed wanders.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKER = Path(__file__).with_name("race_worker.py")
NAMES = {"alone": "fast worker alone", "ddp": "DDP", "paceline": "Paceline"}

Result = dict[str, float]


def race(contestant: str, seed: int, args: argparse.Namespace) -> list[Result]:
    """Run one contestant, and return each of its workers' measurements."""
    with tempfile.TemporaryDirectory() as out:
        script = [str(WORKER), contestant, out, f"--seed={seed}"]
        script += [f"--{name}={getattr(args, name)}" for name in ("data", "epochs", "slowdown")]
        if contestant == "paceline":
            flags = ["--quiet", "--devices", "cpu,cpu", "--dir", f"{out}/run"]
            commands = [["-m", "paceline", "run", *flags, *script]]
        else:
            commands = [[*script, f"--rank={r}"] for r in range(1 if contestant == "alone" else 2)]
        env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        processes = [subprocess.Popen([sys.executable, *c], env=env) for c in commands]
        try:
            if any(process.wait() for process in processes):
                sys.exit(f"{contestant} failed")
        finally:
            for process in processes:
                process.kill()
        return [json.loads(path.read_text()) for path in sorted(Path(out).glob("*.json"))]


def one_seed(seed: int, args: argparse.Namespace) -> dict[str, Result]:
    results = {"alone": race("alone", seed, args)[0]}
    before = race("unsynced", seed, args)
    results["paceline"] = min(race("paceline", seed, args), key=lambda r: r["speed"])
    after = race("unsynced", seed, args)
    results["ddp"] = race("ddp", seed, args)[0]
    fast, slow = ((a["speed"] + b["speed"]) / 2 for a, b in zip(before, after, strict=True))
    for result in results.values():
        result["of_summed"] = result["speed"] / (fast + slow)
        result["to_alone"] = result["speed"] / results["alone"]["speed"]
        result["to_ddp"] = result["speed"] / results["ddp"]["speed"]
    print(
        f"seed {seed}: unsynchronised, the workers do {fast:,.0f} and {slow:,.0f} samples/s "
        f"({fast / slow:.2f} to 1); Paceline does {results['paceline']['speed']:,.0f}",
        flush=True,
    )
    return results


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist", metavar="DIR")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--slowdown", type=float, default=2.5)
    args = parser.parse_args()

    seeds = [one_seed(seed, args) for seed in range(args.seeds)]
    columns = {
        "Share of summed speed": ("of_summed", ".0%"),
        "Against one device": ("to_alone", ".2f"),
        "Against DDP": ("to_ddp", ".2f"),
        "Test accuracy": ("test_accuracy", ".1%"),
        "Test loss": ("test_loss", ".3f"),
    }
    print(f"\nMedian (range) of {args.seeds} seeds. The slow worker is simulated.\n")
    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for contestant, name in NAMES.items():
        cells = [spread([s[contestant][key] for s in seeds], f) for key, f in columns.values()]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""Measure Paceline against its targets and its baselines, and print the table.

Each result is appended to OUT/results.jsonl as it comes. The table shows the latest run of every
case that has one with the same --smoke, --set and --only. A case's method is in suite/cases/.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import json
import os
import platform
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch

from suite import paceline_runs, report, torchft_baselines
from suite.cases import CASES
from suite.runner import CaseRunner
from suite.trial import Unavailable

ROOT = Path(__file__).resolve().parents[1]


def parse() -> argparse.Namespace:
    listed = "".join(f"\n  {name:10}{case.SECONDS:4} s" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"cases, with the time for one seed on two cores:{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: all")
    add("--seeds", type=int, metavar="N", help="default: 3, or 1 with --smoke")
    add("--smoke", action="store_true", help="tiny sizes, whose figures mean nothing")
    add("--out", type=Path, default=ROOT / "build/benchmarks", metavar="DIR")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a Paceline setting")
    add("--only", metavar="REGEX", help="besides the ideal, run only each matching 'GROUP: NAME'")
    add("--report", action="store_true", help="run nothing, and print the stored results")
    args = parser.parse_args()
    if unknown := [case for case in args.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]}; the cases are {', '.join(CASES)}")
    args.settings = dict(setting.partition("=")[::2] for setting in args.set)
    try:
        paceline_runs.check(args.settings)
    except Unavailable as error:
        parser.error(f"--set: {error}")
    return args


def warm_up() -> None:
    """Import once what each forked worker would otherwise import for itself."""
    for module in ("torch._dynamo", "paceline._api.run"):
        importlib.import_module(module)
    with contextlib.suppress(Unavailable):
        torchft_baselines.load()
    gc.freeze()


def origin() -> dict[str, str]:
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return {
        "run": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit,
        "machine": f"{cores}, Python {platform.python_version()}, torch {torch.__version__}",
    }


def append(path: Path, context: dict[str, Any], record: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps({**context, "at": time.time(), **record}) + "\n")


def main() -> int:
    args = parse()
    options = {"smoke": args.smoke, "settings": args.settings, "only": args.only}
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "results.jsonl"
    path.touch()
    if not args.report:
        warm_up()
        context = origin() | {"options": options}
        for case in args.cases or CASES:
            for seed in range(args.seeds or (1 if args.smoke else 3)):
                print(f"{case}, seed {seed}", file=sys.stderr)
                store = functools.partial(append, path, context | {"case": case, "seed": seed})
                CASES[case].measure(CaseRunner(seed=seed, store=store, **options))

    by_case = report.newest([json.loads(line) for line in path.read_text().splitlines()], options)
    if chosen := {name: value for name, value in options.items() if value}:
        print(f"Run with {json.dumps(chosen)}.\n")
    print(report.text(by_case))
    if "race" in by_case:
        try:
            report.plot(by_case["race"], args.out / "quality.png")
        except ImportError:
            print("no plot: install the `bench` extra", file=sys.stderr)
    return any(
        "failed" in record for case in args.cases or CASES for record in by_case.get(case, ())
    )


if __name__ == "__main__":
    sys.exit(main())

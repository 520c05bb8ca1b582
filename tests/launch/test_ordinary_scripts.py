"""A script does under `paceline run` what it does alone. Most of these load no torch, to be quick."""

import json
import os
import re
import shlex
import sys
import textwrap

import pytest

from paceline._launch.processes.output import worker_output

from support.checks import assert_exactly_once
from support.cli import paceline_command

ODD = ["--", "--workers", "3", "-m", "x", "", "a b", "$HOME", "*", "é", os.fsdecode(b"\xff"), "-h"]

LOOKS_AROUND = """
    import atexit, json, logging, logging.config, os, pickle, sys
    import sibling

    class Own:
        pass

    root = logging.getLogger()
    seen = {
        "argv": sys.argv,
        "command": sys.orig_argv[1:],
        "cwd": os.getcwd(),
        "path": sys.path,
        "sibling": sibling.__file__,
        "main": {name: str(globals().get(name)) for name in ("__name__", "__file__", "__package__", "__cached__", "__builtins__")},
        "names": sorted(globals()),
        "spec": __spec__ and __spec__.name,
        "loader": type(__loader__).__name__,
        "logging": [root.level, len(root.handlers)],
    }

    @atexit.register
    def save():
        seen["pickles_at_exit"] = type(pickle.loads(pickle.dumps(Own()))) is Own
        with open("seen.json", "w") as file:
            json.dump(seen, file)
"""

PARSES = """
    import argparse

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, help="the rate")
    parser.parse_args()
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def said(text):
    """The workers' lines, without their ranks."""
    return "".join(re.findall(r"^\[\S+\] (.*\n)", text, re.MULTILINE))


@pytest.mark.parametrize("script", ["./pkg/look.py", "-m pkg.look", "pkg"])
def test_a_script_finds_what_python_would_give_it(jobs, script):
    for name in ("pkg/look.py", "pkg/__main__.py"):
        write(jobs.home / name, LOOKS_AROUND)
    for name in ("pkg/__init__.py", "pkg/sibling.py", "sibling.py"):
        write(jobs.home / name)
    seen = jobs.home / "seen.json"

    jobs.alone(*script.split(), *ODD).finish()
    alone = json.loads(seen.read_text())
    seen.unlink()
    jobs.run(1, *script.split(), *ODD).finish()

    assert alone["argv"][1:] == ODD and alone["pickles_at_exit"]
    assert json.loads(seen.read_text()) == alone


def test_a_usage_error_and_the_help_show_once(jobs):
    write(jobs.home / "train.py", PARSES)
    write(jobs.home / "cluster.yml", "hosts: [{host: localhost, devices: [cpu, cpu]}]")

    for placement, command, status in (
        (["--devices", "cpu,cpu,cpu"], ["train.py", "--lr", "fast"], 2),
        (["--cluster", "cluster.yml"], ["-m", "train", "--help"], 0),
    ):
        alone = jobs.alone(*command).finish(status)
        job = jobs.paceline("run", *placement, *command).finish(status)

        assert "the rate" in alone.out or "invalid float" in alone.err
        assert (said(job.out), said(job.err)) == (alone.out, alone.err)


def test_a_repeat_is_dropped_only_if_its_worker_exits(capsys):
    def shown():
        return capsys.readouterr().err.splitlines()

    def say(rank, text):
        worker_output.write("stderr", f"[{rank}] {text}\n".encode())
        return shown()

    def exit_(rank):
        worker_output.drop_repeats(rank)
        return shown()

    with worker_output.holding_repeats():
        assert say(0, "usage") == ["[0] usage"]
        for rank in (1, 2, 3):
            assert say(rank, "usage") == []
        assert say(1, "error") == []
        assert exit_(1) == ["[1] error"]
        assert say(0, "error") == exit_(0) == []
        assert say(2, "other") == ["[2] usage", "[2] other"]
    assert shown() == ["[3] usage"]
    assert say(3, "error") == ["[3] error"]


def test_output_keeps_its_bytes_and_its_stream_and_needs_no_newline(jobs):
    body = r"""
        import os, sys, time

        sys.stdout.buffer.write(b"latin \xe9\r\n" + b"x" * 200_000 + b"\n")
        while not open("out", "rb").read().endswith(b"x\n"):  # Or the next line could cut in.
            time.sleep(0.01)
        print("1/2\r2/2", file=sys.stderr)
        print("loading", end="", file=sys.stderr)
        while not os.path.exists("go"):
            time.sleep(0.01)
        print(" done", file=sys.stderr)
        while not open("err", "rb").read().endswith(b"done\n"):
            time.sleep(0.01)
        print("the end", end="")
        sys.exit(3)
    """
    write(jobs.home / "train.py", body)
    command = [sys.executable, "-m", "paceline", "run", "--devices", "cpu", "train.py"]
    job = jobs.start("sh", "-c", f"exec {shlex.join(command)} >out 2>err")
    out, err = jobs.home / "out", jobs.home / "err"
    job.wait_for(lambda: err.exists() and b"loading" in err.read_bytes(), "the unfinished line")
    jobs.touch("go")
    job.finish(status=1)

    assert out.read_bytes() == b"[0] latin \xe9\r\n[0] " + b"x" * 200_000 + b"\n[0] the end\n"
    assert err.read_bytes() == (
        b"[0] 1/2\r[0] 2/2\n[0] loading done\n"
        b"paceline: error: rank 0 exited with status 3 before training began\n"
    )


def test_no_one_writes_on_a_line_that_a_worker_has_begun(capsys):
    for piece in (b"[0] a", b"[0] b", b"[box:1] c", b"[0] d\n", b"[box:1] \n"):
        worker_output.write("stdout", piece)

    assert capsys.readouterr().out == "[0] ab\n[box:1] c\n[0] d\n"


def test_a_scripts_own_excepthook_gets_its_error(jobs):
    body = """
        import logging, sys

        def hook(*error):
            logging.critical("it failed", exc_info=error)
            sys.__excepthook__(*error)

        logging.basicConfig(filename="own.log")
        sys.excepthook = hook
        import not_installed
    """
    write(jobs.home / "pkg/__init__.py", body)
    write(jobs.home / "pkg/train.py")
    job = jobs.run(2, "-m", "pkg.train").finish(status=1)

    assert (jobs.home / "own.log").read_text().count("No module named 'not_installed'") == 2
    assert job.err.count("No module named 'not_installed'") == 1
    assert re.search(r'last\):\n  File ".*pkg/__init__.py", line 10', job.err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -m absent.train", "cannot run the module absent.train: there is no absent in "),
        ("run -m pkg.space.absent", "the package pkg.space has no absent"),
        ("run -m pkg.space.train.py", "pkg.space.train is not a package; after -m, leave out"),
        ("run -m pkg/space/train.py", "-m takes a dotted name"),
        ("run -m pkg", "it is a package with no __main__.py"),
        ("join run -m pkg.absent", "the package pkg has no absent"),
        ("join run -m", "-m needs a module's name"),
    ],
)
def test_a_missing_module_is_named_without_an_import(tmp_path, capsys, arguments, message):
    write(tmp_path / "pkg/__init__.py", "raise AssertionError('imported')")
    write(tmp_path / "pkg/space/train.py")

    assert paceline_command(*arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_a_dry_run_shows_the_module(tmp_path, capsys):
    write(tmp_path / "pkg/train.py")
    write(tmp_path / "cluster.yml", "hosts: [{host: localhost}]")

    for placement in ([], ["--cluster", "cluster.yml"], ["--ray", "local"]):
        assert paceline_command("run", "--dry-run", *placement, "-m", "pkg.train", "--quiet") == 0
        assert "script       -m pkg.train --quiet\n" in capsys.readouterr().out


def test_a_module_with_its_own_logging_is_launched_joined_and_resumed_alone(jobs):
    body = """
        import logging.config
        from kit import *
        from . import words

        own = {"class": "logging.FileHandler", "filename": "own.log"}
        logging.config.dictConfig(
            {"version": 1, "handlers": {"own": own}, "root": {"level": "DEBUG", "handlers": ["own"]}}
        )
        logging.getLogger().addHandler(logging.StreamHandler())
        logging.info(words.HELLO)
        train_cells(2000, 1, batch_size=1, step_s=0, hold=sys.argv[1], processes=2)
    """
    write(jobs.home / "pkg/__main__.py", body)
    write(jobs.home / "pkg/words.py", "HELLO = 'hello'")
    write(jobs.home / "pkg/echo.py", "import sys; print(__spec__.name, *sys.argv[1:])")
    job = jobs.paceline("run", "--devices", "cpu", "-m", "pkg", "go")
    job.folder = job.wait_for(lambda: next(jobs.home.glob("runs/pkg-*"), None), "the folder")
    job.wait_for_work(0)
    joiner = jobs.paceline("join", "--devices", "cpu", job.folder, "-m", "pkg.echo", "-h").finish()
    job.process.terminate()
    job.finish(status=143)
    jobs.touch("go")
    alone = jobs.start(sys.executable, "-m", "pkg", "go", env={"PACELINE_RESUME": "1"}).finish()

    assert (
        f"to resume: paceline run --resume --dir {job.folder} --devices cpu -m pkg go\n" in job.err
    )
    assert (said(job.err), said(joiner.out)) == ("hello\n", "pkg.echo -h\n")
    assert (jobs.home / "own.log").read_text() == "hello\n" * 2
    assert list(jobs.home.glob("runs/*")) == [job.folder]
    assert_exactly_once(alone.results())

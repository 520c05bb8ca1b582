"""Imports the whole of torch once, and forks a process for each request of `fork_client`.

The fork takes on what `exec` would have given it: the client's descriptors, environment, working
directory and namespaces, a session of its own, and new random seeds. Python then runs the command
and shuts down as usual. The fork's parent only relays its exit status, and never ends it, so a
launcher that leaves a worker behind is still caught.
"""

import builtins
import ctypes
import fcntl
import gc
import importlib
import io
import json
import multiprocessing.process
import os
import platform
import runpy
import signal
import socket
import sys
import tempfile
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from fork_client import NAMESPACES

# These take effect as Python or torch is loaded. A request that changes one is declined.
_READ_AT_START = ("ATEN_", "LC_ALL", "LD_", "MKL_", "PYTHON", "PYTORCH_", "TORCH_")
_READ_LATER = ("PYTHONUNBUFFERED", "TORCH_NCCL_")
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


def main():
    """Standard input is the listening socket. Only the forks get past `_serve`."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    del sys.path[0]
    _preload()
    words = _serve(socket.socket(fileno=os.dup(0)))
    _run_as_main(*words)


def _preload():
    gc.disable()
    for name in ("numpy.random", "torch", "torch._dynamo"):
        importlib.import_module(name)
    # What a module took from the environment now would be the same in every worker.
    asked, environ_class = [], type(os.environ)

    class Watched(environ_class):
        def __getitem__(self, name):
            asked.append(name)
            return super().__getitem__(name)

    os.environ.__class__ = Watched
    paceline = importlib.import_module("paceline")
    assert paceline.Run and paceline.fit and paceline.Monitor
    os.environ.__class__ = environ_class
    assert not [name for name in asked if name.startswith("PACELINE_")], f"import reads {asked}"
    gc.freeze()
    gc.enable()
    # C's exit handlers run newest first, so this skips only those that the imports registered.
    # They spend a third of a second freeing torch's table of operators.
    if hasattr(_libc, "on_exit"):
        _libc.on_exit(_libc._exit, None)


def _serve(listener):
    """Returns in each fork, with the words that follow `python` and its flags."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            break
        connection.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        message, fds, _, _ = socket.recv_fds(connection, 2**18, 64)
        request = json.loads(message)
        if _start_settings(request["env"]) != _start_settings(os.environ):
            connection.send(b"0")
        elif pid := os.fork():
            for fd in fds:
                os.close(fd)
            connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        else:
            return _become(request, fds, connection.detach())
    except BrokenPipeError:
        pass  # The client was killed.
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _start_settings(env):
    names = [n for n in env if n.startswith(_READ_AT_START) and not n.startswith(_READ_LATER)]
    return {name: env[name] for name in names}


def _become(request, fds, connection):
    command, flags, env = request["command"], request["flags"], request["env"]
    os.setsid()
    for name, fd in zip(NAMESPACES, fds, strict=False):
        if not os.path.samestat(os.fstat(fd), Path("/proc/self/ns", name).stat()):
            assert _libc.setns(fd, 0) == 0, os.strerror(ctypes.get_errno())
    os.chdir(request["cwd"])
    for signum in request["ignored_signals"]:
        signal.signal(signum, signal.SIG_IGN)
    os.environ.clear()
    _show_in_proc(command, env)
    os.environ.update(env)
    os.write(connection, b"%d" % os.getpid())
    _keep_only(dict(zip(request["fds"], fds[len(NAMESPACES) :], strict=True)))
    _open_standard_streams(unbuffered="-u" in flags or bool(env.get("PYTHONUNBUFFERED")))
    _forget_the_server()
    sys.orig_argv, words = command, command[1 + len(flags) :]
    if "-P" not in flags:
        folder = Path.cwd() if words[0] == "-m" else Path(words[0]).resolve().parent
        sys.path.insert(0, str(folder))
    return words


def _show_in_proc(command, env):
    """Overwrite the server's padded command line and environment, by which tests find processes."""
    bounds = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:49])
    for words in (command, map("=".join, env.items())):
        start, end = next(bounds), next(bounds)
        text = os.fsencode("\0".join(words))
        assert len(text) < end - start, "the fork server needs more padding"
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def _keep_only(fds):
    """Give each descriptor the number that is its key, and close all others."""
    spare = max(fds) + 1
    copies = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, spare) for number, fd in fds.items()}
    for number in range(spare):
        if number in copies:
            os.dup2(copies[number], number)
        else:
            os.closerange(number, number + 1)
    os.closerange(spare, os.sysconf("SC_OPEN_MAX"))


def _open_standard_streams(unbuffered):
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old, is_raw = getattr(sys, name), unbuffered and fd > 0
        binary = open(fd, "wb" if fd else "rb", 0 if is_raw else -1, closefd=False)  # noqa: SIM115
        by_line = not is_raw and (fd == 2 or os.isatty(fd))
        stream = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", by_line, is_raw)
        stream.mode = old.mode
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _forget_the_server():
    """Redo what the imports took from their process. Python reseeds `random` by itself."""
    torch = sys.modules["torch"]
    torch.default_generator.seed()
    sys.modules["numpy.random"].seed()
    threads = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
    if threads != 1:
        torch.set_num_threads(threads)
    multiprocessing.process.ORIGINAL_DIR = str(Path.cwd())
    tempfile.tempdir = platform._uname_cache = None


def _run_as_main(first, *rest):
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if first == "-m":
        sys.argv = [first, *rest[1:]]
        sys.modules.pop(rest[0], None)  # runpy warns of a module that is imported already.
        runpy._run_module_as_main(rest[0])  # What `python -m` calls.
    else:
        sys.argv, path = [first, *rest], str(Path(first).absolute())
        vars(main).update(__file__=path, __cached__=None)
        main.__loader__ = SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))

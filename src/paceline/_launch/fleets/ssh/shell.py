"""Starts one of our modules on a host, through the system's ssh.

The remote command is always `sh -s`, and the rest goes to that on standard input. So no value is
read by a login shell of unknown syntax, or shows in a list of processes.
"""

import contextlib
import os
import secrets
import shlex
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from paceline._launch.children import Children, describe_exit
from paceline._launch.cluster.spec import Cluster, Host, Ssh, where
from paceline._launch.request import handed_on
from paceline._protocol.errors import PacelineError
from paceline._protocol.messages import VERSION
from paceline._transport import pipe

GREETING_S = 60.0

_MARK = "PACELINE-"
_SSH_FAILED = 255
_EXIT_S = 3.0
_MAX_LINE_BYTES = 4096


class HostError(PacelineError):
    """A host cannot be used. `key` is the one in its entry that is to blame, if any is."""

    def __init__(self, problem: str, fix: str, key: str | None = None) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem, self.fix, self.key = problem, fix, key


def greet() -> IO[bytes]:
    """The first thing for such a module to do. Returns the pipe for its reports."""
    reports = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not get in among them.
    reports.write(f"\n{_MARK}HERE {VERSION}\n".encode())
    reports.flush()
    return reports


def is_local(host: Host) -> bool:
    return host.host == "localhost" and host.ssh == Ssh()


def path_of(host: Host) -> str:
    if host.path is not None:
        return host.path
    here, home = Path.cwd(), Path.home()
    return str("~" / here.relative_to(home) if here.is_relative_to(home) else here)


def ssh_command(host: Host, forward: tuple[str, int] | None = None) -> list[str]:
    """`forward` is a socket's path there, and the port here that it leads to."""
    if is_local(host):
        return ["sh", "-s"]
    ssh, words = host.ssh, ["ssh", "-T"]
    # The first value that ssh is given for an option counts, so the user's come first.
    options = [*ssh.options, "BatchMode=yes", "RemoteCommand=none"]
    if forward:
        # Not with ExitOnForwardFailure, which a busy port in the user's own config would trip.
        words += ["-R", f"{forward[0]}:127.0.0.1:{forward[1]}"]
    for flag, value in (("-p", ssh.port), ("-l", ssh.user), ("-i", ssh.identity_file)):
        words += [flag, str(value)] if value else []
    for option in options:
        words += ["-o", option]
    return [*words, "--", ssh.target or host.host, "sh -s"]


class Shell:
    """One module on one host. Its one argument is the host's name."""

    def __init__(
        self, cluster: Cluster, index: int, module: str, children: Children, tunnel_to: int
    ) -> None:
        """`tunnel_to` is the port here for a host that has a tunnel. Raises `HostError`."""
        self.host = host = cluster.hosts[index]
        tunnelled = host.tunnel and not is_local(host)
        self.tunnel = f"/tmp/paceline-{secrets.token_hex(8)}.sock" if tunnelled else None
        self._children = children
        self._complaints: deque[str] = deque(maxlen=5)
        self._lock = threading.Lock()
        command = ssh_command(host, (self.tunnel, tunnel_to) if self.tunnel else None)
        try:
            self._process = children.spawn(
                command,
                cwd=Path.home() if is_local(host) and Path.home().is_dir() else None,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise HostError(f"cannot run ssh: {error.strerror}", "install OpenSSH") from None
        self._listener = threading.Thread(target=self._collect_complaints, daemon=True)
        self._listener.start()
        env = handed_on() | cluster.env | host.env
        self._send(os.fsencode(_script(host, env, module, self.tunnel)))

    def await_greeting(self) -> None:
        """Raises `HostError`. Nothing may be written before this returns, as sh would read it."""
        assert self._process.stdout is not None
        with self.deadline(GREETING_S):
            # Login scripts may print what they like first.
            while line := self._process.stdout.readline(_MAX_LINE_BYTES):
                if line.startswith(_MARK.encode()):
                    self._judge(line.decode(errors="replace").removeprefix(_MARK).split())
                    return
            raise self._failure_to_start(self.wait())

    @contextlib.contextmanager
    def deadline(self, patience_s: float) -> Iterator[None]:
        """If the block takes longer, ssh is killed, and so a `read` in it ends."""

        def give_up() -> None:
            self._complaints.append(f"no answer in {patience_s:g} s")
            self.kill()

        timer = threading.Timer(patience_s, give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def write(self, value: object) -> None:
        """If the host is gone this is lost, and `read` soon says so."""
        self._send(pipe.pack(value))

    def read(self, kind: Any) -> Any:
        """Raises `EOFError` at the end."""
        assert self._process.stdout is not None
        return pipe.read(self._process.stdout, kind)

    def hang_up(self) -> None:
        """Tell the module to tidy up and go."""
        assert self._process.stdin is not None
        with self._lock, contextlib.suppress(OSError):
            self._process.stdin.close()

    def kill(self) -> None:
        self._children.signal(self._process, signal.SIGKILL)

    def wait(self) -> int:
        """For the reader, once it has read the end."""
        assert self._process.stdout is not None
        self.hang_up()
        self._process.stdout.close()
        try:
            code = self._children.wait(self._process, _EXIT_S)
        except subprocess.TimeoutExpired:
            # ssh outlasts its command on a link that is cut, or for a login script's daemon.
            self.kill()
            code = self._children.wait(self._process)
        self._listener.join(1.0)
        return code

    def last_words(self, code: int) -> str:
        return self._complaints[-1] if self._complaints else f"ssh {describe_exit(code)}"

    def _send(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _collect_complaints(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            while line := lines.readline(_MAX_LINE_BYTES):
                if text := line.decode(errors="replace").strip():
                    self._complaints.append(text)

    def _judge(self, words: list[str]) -> None:
        host = self.host
        if words == ["HERE", str(VERSION)]:
            return
        self.wait()
        if words == ["NO-TUNNEL"]:
            fix = "a tunnel needs AllowTcpForwarding and AllowStreamLocalForwarding in its sshd"
            raise HostError(f"ssh to {host.host} could not forward a socket", fix, "tunnel")
        if words == ["NO-PATH"]:
            problem = f"{host.host} has no folder {path_of(host)}"
            raise HostError(problem, "copy the project there, or set path", "path")
        if words == ["NO-PYTHON"]:
            problem = f"{host.host} has no {' and no '.join(pythons(host))}"
            raise HostError(problem, "set python to the one that has Paceline", "python")
        raise HostError(
            f"Paceline on {host.host} speaks protocol version {' '.join(words[1:])[:20]}, and "
            f"this one speaks {VERSION}",
            "install the same release on both",
        )

    def _failure_to_start(self, code: int) -> HostError:
        host, said = self.host, self.last_words(code)
        if code != _SSH_FAILED and code >= 0:
            fix = "install this release of Paceline there, for Python 3.11 or later, or set python"
            return HostError(f"Paceline does not start on {host.host}: {said}", fix, "python")
        login = shlex.join(word for word in ssh_command(host)[:-1] if word != "-T")
        fix = f"see that `{login} true` works"
        if "Host key verification failed" in said:
            fix = "log in once with ssh, and check the host's key"
        elif "Permission denied" in said:
            fix = "put your key there with ssh-copy-id, and unlock it with ssh-add"
        return HostError(f"ssh to {host.host} failed: {said.rstrip('.')}", fix)


def blame(cluster: Cluster, index: int, error: HostError) -> str:
    field = f"hosts[{index}]" + (f".{error.key}" if error.key else "")
    return f"{where(cluster, field)}: {error}"


def pythons(host: Host) -> list[str]:
    return [host.python] if host.python else [sys.executable, "python3"]


def _script(host: Host, env: dict[str, str], module: str, tunnel: str | None) -> str:
    """One compound command, so that sh has read all of it before any of it runs."""
    arguments = shlex.join(["-P", "-m", module, host.host])
    lines = []
    if tunnel:
        lines.append(f"test -S {tunnel} || {{ echo; echo {_MARK}NO-TUNNEL; exit 2; }}")
        # sshd never removes the socket. After `exec`, that is the module's task.
        lines.append(f"trap 'rm -f {tunnel}' EXIT")
    lines += [
        "unset CDPATH",
        f"cd -- {_word(path_of(host))} 2>/dev/null || {{ echo; echo {_MARK}NO-PATH; exit 2; }}",
        *(f"export {name}={shlex.quote(value)}" for name, value in env.items()),
        *(
            f"command -v {python} >/dev/null && exec {python} {arguments}"
            for python in map(_word, pythons(host))
        ),
        f"echo; echo {_MARK}NO-PYTHON; exit 2",
    ]
    return "{\n" + "\n".join(lines) + "\n}\n"


def _word(path: str) -> str:
    """Only a leading ~ means anything."""
    if path == "~" or path.startswith("~/"):
        return f'"$HOME"{shlex.quote(path[1:]) if path[1:] else ""}'
    return shlex.quote(path)

"""A `subprocess.Popen` that has the fork server start the processes that would import torch.

Importing torch and its compiler takes five seconds, and the tests start hundreds of workers. The
launcher, the coordinator and the agents do not import torch, and start as they do for a user.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys

SERVER_VARIABLE = "PACELINE_TEST_FORK_SERVER"  # The path of its socket.
NAMESPACES = ("net", "uts", "mnt")


class Popen(subprocess.Popen):
    """Differs from its base in one way: a forked child is not ours, so its status is relayed."""

    _connection = None

    def _execute_child(self, *arguments):
        command, executable, preexec_fn, _, pass_fds, cwd, env, _, _, shell = arguments[:10]
        pipes, new_session = arguments[10:16], arguments[21]
        env = dict(os.environ if env is None else env)
        # A process cannot be moved into our session, so only one that leaves it can be forked.
        is_plain = new_session and not (executable or preexec_fn or shell)
        if is_plain and SERVER_VARIABLE in env and (request := _request(command, env)):
            stdin, _, _, stdout, _, stderr = pipes
            fds = {n: n if fd == -1 else fd for n, fd in enumerate((stdin, stdout, stderr))}
            request["cwd"] = os.path.abspath(cwd or ".")  # noqa: PTH100 (pathlib is slow to import)
            if self._fork(request, fds | {fd: fd for fd in pass_fds}):
                self._close_pipe_fds(*pipes)
                return
        super()._execute_child(*arguments)

    def _fork(self, request, fds):
        """False if the server declines. `fds` maps the child's descriptors to ours."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect(request["env"][SERVER_VARIABLE])
        namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
        message = json.dumps(request | {"fds": list(fds)}).encode()
        socket.send_fds(connection, [message], [*namespaces, *fds.values()])
        for fd in namespaces:
            os.close(fd)
        if pid := int(connection.recv(32)):
            self.pid, self._connection = pid, connection
        else:
            connection.close()
        return bool(pid)

    def poll(self):
        return self._relayed_status(0) if self._connection else super().poll()

    def wait(self, timeout=None):
        if not self._connection:
            return super().wait(timeout)
        if self._relayed_status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _relayed_status(self, timeout_s):
        if self.returncode is None and select.select([self._connection], [], [], timeout_s)[0]:
            # It stays in the socket, for any other thread that is waiting.
            self.returncode = int(self._connection.recv(32, socket.MSG_PEEK))
        return self.returncode

    def __del__(self):
        if self._connection:
            self._connection.close()
        super().__del__()


def _request(command, env):
    """What to ask of the server, if this is a worker, a script or torchrun in our own Python."""
    if not isinstance(command, list | tuple):
        return None
    python, *words = command = [os.fsdecode(word) for word in command]
    flags = []
    while words and words[0] in ("-P", "-u"):
        flags.append(words.pop(0))
    if python != sys.executable or not words:
        return None
    is_worker = words[0] == "-m" and "PACELINE_WORKER_CONFIG" in env
    if not (is_worker or words[0].endswith(".py") or words[:2] == ["-m", "torch.distributed.run"]):
        return None
    ignored = [n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN]
    return {"command": command, "flags": flags, "env": env, "ignored_signals": ignored}

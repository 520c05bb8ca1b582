"""`paceline run --ray`. The launcher is Ray's driver, so the actors end with it."""

import importlib.util
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from paceline._launch import launcher
from paceline._launch.children import Children
from paceline._launch.devices import MAX_WORKERS
from paceline._launch.fleets.interface import Fleet, WorkerExit
from paceline._launch.fleets.ssh.orders import Approach
from paceline._launch.keeper import Keeper
from paceline._launch.request import Launch
from paceline._monitor.sinks.terminal import Terminal
from paceline._protocol.configs import Address
from paceline._protocol.errors import RunFailed, UsageError
from paceline._protocol.settings import parse_settings

_LOCAL = "local"


def prepare(launch: Launch, address: str, workers: int | None) -> Launch:
    """Checks all that can be checked without a word to Ray."""
    if importlib.util.find_spec("ray") is None:
        raise UsageError(
            "--ray needs the ray package; install Paceline with its extra: pip install '.[ray]'"
        )
    if not address.strip() or "://" in address:
        raise UsageError(
            f"--ray is {address!r}, but must be auto, local or the HOST:PORT of Ray's head; the "
            "workers dial the launcher, so run it on a node of the cluster"
        )
    if workers is not None:
        if not 1 <= workers <= MAX_WORKERS:
            raise UsageError(f"--workers is {workers}, but must be from 1 to {MAX_WORKERS}")
        parse_settings(launch.flags).check_cohort(workers)
    listen = launch.listen or Address("127.0.0.1" if address == _LOCAL else "", 0)
    return replace(launch, listen=listen)


def plan(address: str, workers: int | None) -> str:
    count = workers or "one for each GPU, or else one"
    return f"ray          {address}; workers: {count}"


def run(launch: Launch, address: str, workers: int | None, terminal: Terminal) -> launcher.Outcome:
    import ray

    from paceline._launch.fleets.ray.actors import Actors

    # A Ray of our own has room for all, since CPU workers may share cores.
    cpus = max(workers or 1, os.cpu_count() or 1)
    own: dict[str, Any] = {"num_cpus": cpus, "include_dashboard": False}
    try:
        ray.init(
            address,
            logging_level=logging.ERROR,
            log_to_driver=False,
            **own if address == _LOCAL else {},
        )
    except (OSError, ValueError, RuntimeError) as error:
        why = str(error).strip().partition("\n")[0]
        raise RunFailed(f"cannot use Ray at {address}: {why}") from None

    def recruit(
        launch: Launch, keeper: Keeper, _: Children, post: Callable[[WorkerExit], None]
    ) -> Fleet:
        assert launch.listen is not None and keeper.public_port is not None
        names = [launch.listen.host]
        if launch.listen.host in ("", "0.0.0.0", "::"):
            names = [ray.util.get_node_ip_address(), socket.gethostname()]
        approach = Approach(
            secret=keeper.endpoint.secret, port=keeper.public_port, names=tuple(names)
        )
        return Actors(launch, approach, post, terminal, count=workers or gpus or 1, gpu=gpus > 0)

    try:
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if address == _LOCAL and gpus and (workers or 0) > gpus:
            raise UsageError(f"--workers is {workers}, but Ray finds only {gpus} GPU here")
        return launcher.run(launch, terminal, recruit)
    finally:
        ray.shutdown()

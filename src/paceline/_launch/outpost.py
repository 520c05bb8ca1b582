"""What a host works out for itself: its devices, its address, and its way to the coordinator."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import psutil
from msgspec.structs import replace

from paceline._launch import devices
from paceline._launch.fleets.ssh.orders import Approach
from paceline._protocol.configs import Address, Endpoint, RemoteHost
from paceline._protocol.errors import UsageError
from paceline._transport.relay import Relay


def resolve_devices(host: str, asked: Literal["all"] | tuple[str, ...]) -> list[devices.Device]:
    """The `UsageError` goes on from the key's name."""
    gpus = devices.visible_gpus(os.environ, devices.installed_gpus())
    if asked == "all":
        return devices.choose(None, None, gpus)
    for label in asked:
        if label != "cpu" and (index := int(label.removeprefix("cuda:"))) >= len(gpus):
            has = (
                f"{len(gpus)} GPU{'s' * (len(gpus) > 1)} ({', '.join(map(str, range(len(gpus))))})"
            )
            raise UsageError(f"lists GPU {index}, but {host} has {has if gpus else 'no GPU'}")
    return devices.choose(None, ",".join(asked), gpus)


def address_of(host: str, interface: str) -> str:
    """The `UsageError` goes on from the key's name."""
    usable = {
        name: sorted(
            (entry.family != socket.AF_INET, entry.address)
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        )
        for name, entries in psutil.net_if_addrs().items()
    }
    if not usable.get(interface):
        names = ", ".join(f"{name} ({found[0][1]})" for name, found in usable.items() if found)
        raise UsageError(f"is {interface}, but {host} has addresses only on {names}")
    return usable[interface][0][1]


def candidates(approach: Approach) -> list[Address | str]:
    if approach.tunnel:
        return [approach.tunnel]
    client = os.environ.get("SSH_CONNECTION", "").split()[:1] if approach.after_ssh_client else []
    return [Address(name, approach.port) for name in dict.fromkeys([*client, *approach.names])]


@contextlib.contextmanager
def relayed(
    addresses: Sequence[Address | str],
    secret: bytes,
    host: str,
    flags: Mapping[str, str],
    own_address: str | None = None,
) -> Iterator[tuple[Endpoint, RemoteHost]]:
    """A relay for this host's workers, and what their tickets say of it. Raises `RunFailed`."""
    with (
        contextlib.closing(Relay(addresses, secret)) as relay,
        tempfile.TemporaryDirectory(prefix="paceline-", ignore_cleanup_errors=True) as spool,
    ):
        route = replace(relay.route, address=own_address or relay.route.address)
        yield relay.endpoint(flags), RemoteHost(host=host, route=route, spool=spool)

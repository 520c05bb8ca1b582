"""What a host finds out about itself, with no network."""

import importlib.metadata
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import pynvml

from paceline._doctor import questions as q
from paceline._launch import outpost
from paceline._launch.children import Children, Process, describe_exit
from paceline._launch.devices import Device
from paceline._protocol.errors import UsageError


def own_release() -> str | None:
    try:
        return importlib.metadata.version("paceline")
    except importlib.metadata.PackageNotFoundError:
        return None


def take(host: str, survey: q.Survey) -> tuple[q.Facts, list[Device]]:
    devices: list[Device] = []
    labels: tuple[str, ...] | q.Failed
    address: str | q.Failed | None
    try:
        devices = outpost.resolve_devices(host, survey.devices)
        labels = tuple(device.label for device in devices)
    except UsageError as error:
        labels = q.Failed(as_text(error))
    try:
        address = outpost.address_of(host, survey.interface) if survey.interface else None
    except UsageError as error:
        address = q.Failed(as_text(error))
    facts = q.Facts(
        python=platform.python_version(),
        executable=as_text(sys.executable),
        paceline=own_release(),
        folder=as_text(Path.cwd()),
        temp=_temp(),
        devices=labels,
        address=address,
        driver_trouble=_driver_trouble(),
    )
    return facts, devices


def start_trial(devices: list[Device], children: Children) -> Process:
    gpus = [device.gpu for device in devices if device.gpu]
    order = {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return children.start(
        "paceline._doctor.torch_trial",
        [str(len(gpus))],
        env={**os.environ, **order, "CUDA_VISIBLE_DEVICES": ",".join(gpus)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def await_trial(process: Process, children: Children) -> q.Torch | q.Failed:
    try:
        out, err = process.communicate(timeout=q.TORCH_S)
    except subprocess.TimeoutExpired:
        children.signal(process, signal.SIGKILL)
        return q.Failed(f"no answer in {q.TORCH_S:g} s")
    code = children.wait(process)
    try:
        return msgspec.json.decode(_last_line(out), type=q.Torch)
    except msgspec.DecodeError:
        return q.Failed(_last_line(err) if code > 0 and err else f"it {describe_exit(code)}")


def as_text(value: object) -> str:
    """A name from the system need not be Unicode, and a message must be."""
    return os.fsencode(str(value)).decode(errors="backslashreplace")


def _last_line(output: bytes) -> str:
    return output.strip().rpartition(b"\n")[2].decode(errors="replace")


def _temp() -> q.Temp | q.Failed:
    try:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(2**16))
            file.flush()
        folder = tempfile.gettempdir()
        return q.Temp(as_text(folder), shutil.disk_usage(folder).free)
    except OSError as error:
        return q.Failed(as_text(error.strerror or error))


def _driver_trouble() -> str | None:
    """A launch takes a broken driver for no GPU, and trains on the CPU."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error)
    pynvml.nvmlShutdown()
    return None

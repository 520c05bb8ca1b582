"""Findings on a host's versions and devices."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from paceline._doctor import questions as q
from paceline._doctor.chart import Chart
from paceline._doctor.report import Finding, error, ok, warning
from paceline._launch.cluster.spec import Cluster, where
from paceline._protocol.messages import VERSION

TORCH_FROM, TORCH_BELOW = (2, 11), (2, 15)
TORCH_REQUIREMENT = "torch>={}.{},<{}.{}".format(*TORCH_FROM, *TORCH_BELOW)

_CHECK_DRIVER = "see that nvidia-smi works there; after a driver's upgrade, that takes a reboot"


def versions(
    cluster: Cluster, chart: Chart, charts: Sequence[Chart], release: str | None
) -> Iterator[Finding]:
    if not isinstance(facts := chart.facts, q.Facts):
        return
    torch, values = chart.torch, _releases(chart)
    text = f"Python {facts.python}, Paceline {facts.paceline or 'from source'} (protocol {VERSION})"
    text += f", torch {torch.version}" if isinstance(torch, q.Torch) else ""
    yield ok("versions", text, **values, protocol=VERSION)
    install = f"`{facts.executable} -m pip install '{TORCH_REQUIREMENT}'`"
    if isinstance(torch, q.Failed):
        yield error("versions", f"torch does not start: {torch.why}", f"try {install}")
    elif torch and not TORCH_FROM <= _minor(torch.version) < TORCH_BELOW:
        yield error("versions", f"torch {torch.version} is not supported", f"run {install}")
    elif torch and not torch.gloo:
        yield error("versions", "torch was built without Gloo", "install an official build")
    if release and facts.paceline not in (None, release):
        text = f"it has Paceline {facts.paceline}, and this machine has {release}"
        yield warning("versions", text, "install the same release on both")
    yield from _differences(cluster, values, charts)


def _differences(
    cluster: Cluster, own: dict[str, str], charts: Sequence[Chart]
) -> Iterator[Finding]:
    """The odd ones out are warned of. Patch releases, and builds of one release, are alike."""
    for key, name in (("python", "Python"), ("torch", "torch")):
        if key not in own:
            continue
        known = [(c.index, found) for c in charts if (found := _releases(c).get(key))]
        [(usual, _)] = Counter(_minor(found) for _, found in known).most_common(1)
        if _minor(own[key]) != usual:
            index, theirs = next(each for each in known if _minor(each[1]) == usual)
            text = f"it has {name} {own[key]}, and {cluster.hosts[index].host} has {theirs}"
            yield warning("versions", text, f"install the same {name} on all hosts")


def _releases(chart: Chart) -> dict[str, str]:
    found: dict[str, str | None] = {}
    if isinstance(chart.facts, q.Facts):
        found |= {"python": chart.facts.python, "paceline": chart.facts.paceline}
    if isinstance(chart.torch, q.Torch):
        found["torch"] = chart.torch.version
    return {name: version for name, version in found.items() if version}


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:2]))


def devices(cluster: Cluster, chart: Chart) -> Iterator[Finding]:
    if isinstance(facts := chart.facts, q.Failed):
        yield error("devices", f"cannot take stock of the host: {facts.why}", _CHECK_DRIVER)
    if not isinstance(facts, q.Facts):
        return
    asked = cluster.hosts[chart.index].devices
    if isinstance(facts.devices, q.Failed):
        text = f"{where(cluster, f'hosts[{chart.index}].devices')} {facts.devices.why}"
        yield error("devices", text, "list only devices that it has, or see that nvidia-smi works")
    elif set(facts.devices) == {"cpu"}:
        yield ok("devices", "cpu (no GPU found)" if asked == "all" else ", ".join(facts.devices))
    elif isinstance(chart.torch, q.Torch):
        yield from _gpus(facts.devices, chart.torch)
    if facts.driver_trouble and (asked == "all" or set(asked) != {"cpu"}):
        text = f"the NVIDIA driver does not work: {facts.driver_trouble}"
        yield warning("devices", text, _CHECK_DRIVER)


def _gpus(labels: tuple[str, ...], torch: q.Torch) -> Iterator[Finding]:
    gpus = dict(zip((label for label in labels if label != "cpu"), torch.gpus, strict=True))
    if torch.cuda is None:
        text = f"the driver sees {', '.join(gpus)}, but torch {torch.version} is built without CUDA"
        yield error("devices", text, "install a CUDA build of torch, or choose the device cpu")
        return
    names = {label: f" ({gpu.name})" for label, gpu in gpus.items() if isinstance(gpu, q.Gpu)}
    if working := [each + names.get(each, "") for each in labels if each in (*names, "cpu")]:
        yield ok("devices", ", ".join(working) + ("; NCCL is available" * torch.nccl))
    for label, gpu in gpus.items():
        if isinstance(gpu, q.Failed):
            fix = (
                "see that the GPU has free memory, and that it and its driver suit this torch, "
                f"which is built for CUDA {torch.cuda}"
            )
            yield error("devices", f"torch cannot use {label}: {gpu.why}", fix)
    if not torch.nccl:
        text = "torch was built without NCCL, so weights would go over Gloo, which is slower"
        yield warning("devices", text, "install an official CUDA build of torch")

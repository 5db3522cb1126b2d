"""Whether each accelerator's load can be read."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from threading import Thread

from dispatcher.doctor.case import PATIENCE, Case, Finding, failure, fine, warning
from dispatcher.load.gpu.drm import Drm, is_nvidia
from dispatcher.load.gpu.jetson import Jetson
from dispatcher.load.gpu.meters import Driver
from dispatcher.load.gpu.nvidia import Nvidia

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def gpus(case: Case) -> Iterator[Finding]:
    host = case.host
    if Jetson(host).present():
        found = [_try(Jetson(host), "tegra", "run this as root on the host")]
    else:
        found = list(_nvidia(case))
    for driver, pattern in (Drm(host), "drm/renderD*"), (Drm(host, npus=True), "accel/accel*"):
        for node in sorted(host.sys.glob(f"class/{pattern}")):
            if not is_nvidia(node / "device"):
                remedy = "give its backends another source of load: see docs/load.md"
                found.append(_try(driver, node.name, remedy))
    yield from found or [fine("none found")]


def _nvidia(case: Case) -> Iterator[Finding]:
    if Nvidia(case.host).present():
        remedy = (
            "see that `nvidia-smi` works here; a container needs NVIDIA_VISIBLE_DEVICES=all"
            " and NVIDIA_DRIVER_CAPABILITIES=utility"
        )
        for name in sorted(each.name for each in case.host.dev.glob("nvidia[0-9]*")) or ["0"]:
            yield _try(Nvidia(case.host), name, remedy)
        return
    for device in sorted(case.host.sys.glob("bus/pci/devices/*")):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
            yield warning(
                f"the NVIDIA GPU at {device.name} has no /dev/nvidiactl, so its load is unknown",
                "install NVIDIA's driver; in a container, use NVIDIA's runtime",
            )


def _try(driver: Driver, name: str, remedy: str) -> Finding:
    """In a thread that we can abandon, since a failing GPU hangs its callers."""
    outcome: Future[list[str]] = Future()

    def read() -> None:
        try:
            outcome.set_result(driver.find(name).read(time.monotonic()).problems)
        except Exception as error:  # each vendor's library has errors of its own
            outcome.set_result([str(error)])

    Thread(target=read, daemon=True).start()
    try:
        problems = outcome.result(PATIENCE)
    except TimeoutError:
        return failure(f"{name} does not answer", "look in `dmesg`, then reset it or reboot")
    return warning(f"{name}: {problems[0]}", remedy) if problems else fine(f"{name} can be read")

"""A page of flows out of a million, and a search of a full history, over a real daemon's socket.

sudo .venv/bin/python -m benchmarks.flows
"""

from ipaddress import IPv4Address

import numpy as np
import psutil

from benchmarks.api import timed
from dispatcher.datapath.flows import FlowTable
from dispatcher.datapath.maps import Maps
from dispatcher.history.segments import SEGMENT_BYTES, TOTAL_BYTES, Segments
from dispatcher.lab import Lab, Site

FLOWS = 1_000_000
FIRST_CLIENT = IPv4Address("10.0.0.0")
ROUNDS = 20


def fill_table(daemon):
    """Copies the one real flow, for other clients."""
    shared = Maps(daemon.pin_dir / "maps").bindings
    bindings = shared.as_numpy(shared.share())
    table = FlowTable(daemon.pin_dir, bindings)
    [model] = table.find(bindings["service"] > 0)
    for clients in np.split(np.arange(FLOWS) + int(FIRST_CLIENT), 20):
        copies, packed = np.repeat(model, len(clients)), clients.astype(">u4")
        copies["client"][:, 12:] = packed[:, None].view(np.uint8)
        copies["flow"]["client"] = packed.view("<u4")
        table.submit(copies, "ERRAND_ADOPT")


def fill_history(daemon):
    """Copies the one real event."""
    daemon.restart()  # which writes it
    log = Segments(daemon.state_dir / "history")
    line = next(log.directory.iterdir()).read_bytes()
    for _ in range(TOTAL_BYTES // SEGMENT_BYTES):
        log.append(line * (SEGMENT_BYTES // len(line) + 1))


def main():
    with Lab() as lab:
        site = Site(lab, pods=1)
        site.serve_echo()
        daemon = site.start(site.service(), site.service("idle", port=7001), maxFlows=1 << 20)
        site.connect().who()
        fill_history(daemon)
        fill_table(daemon)
        process = psutil.Process(daemon.process.pid)
        print(f"{daemon.get('/v1/node')['flows']:,} flows")
        print(f"{'':40} {'median ms':>10} {'worst ms':>10} {'CPU ms':>10}")
        for path in (
            "/v1/flows",
            "/v1/flows?limit=1000&cursor=700000",
            f"/v1/flows?client={FIRST_CLIENT + 123456}",
            "/v1/flows?service=idle",
            "/v1/history",
            "/v1/history?client=10.9.9.9",
            "/v1/history?until=2000-01-01T00:00Z",
        ):
            before = sum(process.cpu_times()[:2])
            times = timed(lambda path=path: daemon.get(path), ROUNDS)
            cpu = (sum(process.cpu_times()[:2]) - before) / (ROUNDS + 1)
            print(f"{path:40} {np.median(times) * 1e3:10.1f} {max(times) * 1e3:10.1f}", end=" ")
            print(f"{cpu * 1e3:10.1f}", flush=True)


if __name__ == "__main__":
    main()

"""Real HAProxy on a lab's node, as a rival."""

from dispatcher.lab import VIP


def start_haproxy(node, backends_by_port, *, cgroup=None):
    """Proxy each of the VIP's ports. Its backend is given as lines of HAProxy's configuration."""
    lines = [
        "global",
        "maxconn 400",
        "defaults",
        "mode tcp",
        "option splice-auto",
        "timeout connect 5s",
        "timeout client 1h",
        "timeout server 1h",
    ]
    for port, backend in backends_by_port.items():
        lines += [f"listen port-{port}", f"bind {VIP}:{port}", *backend]
    config = node.lab.directory / f"haproxy-{next(node.lab.numbers)}.cfg"
    config.write_text("\n".join(lines) + "\n")
    node.ip(f"address replace {VIP} dev lo")
    process = node.spawn(["haproxy", "-db", "-f", config], cgroup=cgroup)
    node.wait_for_port(max(backends_by_port))
    return process

from dispatcher.lab import Cgroup, Site, wait_for

SPIN = "timeout 100 sh -c 'while :; do :; done'"


def test_cpu_load_moves_new_sessions_away_and_breaks_none(lab):
    site = Site(lab, pods=2, attach="xdp")
    site.serve_echo()
    cgroups = {pod: Cgroup(lab, pod.name, cpu=0.1) for pod in site.pods}
    backends = [site.backend(pod, load={"cgroup": cgroups[pod].path}) for pod in site.pods]
    dispatcher = site.start(site.service(backends=backends))
    assert [each["mode"] for each in dispatcher.get("/v1/node")["attachments"]] == ["xdp"]
    sessions = {}

    def cpu(backend):
        return dispatcher.backends("echo")[backend]["load"].get("cpu", -1)

    def has_room(backend):
        return dispatcher.backends("echo")[backend]["state"] == "ready"

    def open_session():
        session = site.connect(udp=bool(len(sessions) % 2))
        sessions[session] = session.who().name
        return sessions[session]

    wait_for(lambda: cpu("pod-1") == cpu("pod-2") == 0)
    assert {open_session() for _ in range(20)} == {"pod-1", "pod-2"}

    spinner = site.pods[0].spawn(SPIN, cgroup=cgroups[site.pods[0]])
    wait_for(lambda: cpu("pod-1") > 1.2)
    assert open_session() == "pod-2"
    for _ in range(20):
        # Both pods are full while other work fills this machine, and then they must share.
        had_room = has_room("pod-2")
        assert open_session() == "pod-2" or not (had_room and has_room("pod-2"))
    assert {session: session.who().name for session in sessions} == sessions

    spinner.terminate()
    wait_for(lambda: cpu("pod-1") == 0 and open_session() == "pod-1")
    assert {session: session.who().name for session in sessions} == sessions

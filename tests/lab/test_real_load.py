from dispatcher.lab import Cgroup, Site, wait_for

SPIN = "timeout 100 sh -c 'while :; do :; done'"


def test_cpu_load_moves_new_sessions_away_and_breaks_none(lab):
    site = Site(lab, pods=2, attach="xdp")
    site.serve_echo()
    cgroups = {pod: Cgroup(lab, pod.name, cpu=0.1) for pod in site.pods}
    backends = [site.backend(pod, load={"cgroup": cgroups[pod].path}) for pod in site.pods]
    dispatcher = site.start(site.service(backends=backends))
    assert [each["mode"] for each in dispatcher.get("/v1/node")["attachments"]] == ["xdp"]

    def cpu(backend):
        return dispatcher.backends("echo")[backend]["load"].get("cpu", -1)

    def open_sessions():
        sessions = [site.connect(udp=bool(n % 2)) for n in range(20)]
        return {session: session.who().name for session in sessions}

    wait_for(lambda: cpu("pod-1") == cpu("pod-2") == 0)
    running = open_sessions()
    assert set(running.values()) == {"pod-1", "pod-2"}

    spinner = site.pods[0].spawn(SPIN, cgroup=cgroups[site.pods[0]])
    wait_for(lambda: cpu("pod-1") > 0.9 and dispatcher.backends("echo")["pod-1"]["share"] == 0)
    assert set(open_sessions().values()) == {"pod-2"}
    assert {session: session.who().name for session in running} == running

    spinner.terminate()
    wait_for(lambda: cpu("pod-1") == 0 and dispatcher.backends("echo")["pod-1"]["share"] > 0)
    assert "pod-1" in open_sessions().values()
    assert {session: session.who().name for session in running} == running

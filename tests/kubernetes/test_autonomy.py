"""With the API server slow, silent or away."""

import shutil

import pytest

from dispatcher.lab import wait_for
from dispatcher.model.errors import HostError
from dispatcher.sources.kubernetes import source as source_module
from dispatcher.sources.kubernetes.client import Api
from dispatcher.sources.kubernetes.mirror import Mirror, Pace
from dispatcher.sources.kubernetes.objects import ADDRESS_POOLS, Node
from tests.kubernetes.world import QUICK, VIP, Background, endpoint


@pytest.fixture
def short_patience(monkeypatch):
    monkeypatch.setattr(source_module, "_PATIENCE", 0.3)


@pytest.fixture
def saved(world):
    """A source that has served `web` with the backend `a`, saved that, and stopped."""
    world.service("web", vips=[VIP])
    world.slice("web", endpoint("a", "10.244.1.5"))
    world.policy("web", algorithm="Hash", rebalance={})
    source = world.follow()
    wait_for((world.directory / "state/kubernetes/node.json").exists)
    source.stop()
    return source


def test_after_a_reboot_the_disk_serves_until_the_cluster_is_back(world, saved, short_patience):
    saved.link.cut()
    world.slice("web", endpoint("b", "10.244.1.6"))
    source = world.follow(link=saved.link)
    desired = source.until(lambda d: "kubernetes" in d.problems)
    assert desired.services == saved.published[-1].services
    assert desired.settings == saved.published[-1].settings
    saved.link.restore()
    source.backends(world.key("web"), "b")
    source.until(lambda d: not d.problems)


def test_a_service_deleted_meanwhile_leaves_the_disk_too(world, saved):
    world.delete(f"/api/v1/namespaces/{world.namespace}/services/web")
    world.follow().until(lambda d: not d.services)
    wait_for(lambda: not list(world.directory.glob("state/kubernetes/web.*")))


def test_a_corrupt_file_is_reported_and_written_again(world, saved, short_patience):
    file = world.directory / f"state/kubernetes/{world.key('web')}.json"
    file.write_text('{"version": 1, "data": {"name": 3')
    saved.link.cut()
    source = world.follow(link=saved.link)
    assert "corrupt" in source.until().problems["kubernetes state"]
    saved.link.restore()
    source.until(lambda d: d.services and not d.problems)
    assert file.exists()


def test_a_disk_that_cannot_be_written_is_reported_and_tried_again(world):
    source = world.follow()
    state = world.directory / "state"
    wait_for((state / "kubernetes/node.json").exists)
    shutil.rmtree(state)
    state.touch()
    world.service("web", vips=[VIP])
    # The end of the first write may fail too, before the Service is heard of.
    source.until(lambda d: d.services and "cannot write" in d.problems.get("kubernetes state", ""))
    state.unlink()
    source.until(lambda d: not d.problems)
    assert (state / f"kubernetes/{world.key('web')}.json").exists()


def test_with_neither_a_cluster_nor_a_disk_it_says_so(world, short_patience):
    link = world.server.link()
    link.cut()
    with pytest.raises(HostError, match=r"cannot reach https://127\.0\.0\.1.*no earlier state"):
        world.follow(link=link).until()


@pytest.mark.parametrize("content", ["", "users: [{token: s3cret"])
def test_a_bad_kubeconfig_is_named_and_not_quoted(world, content):
    link = world.server.link()
    link.kubeconfig.write_text(content)
    with pytest.raises(HostError, match="cannot find the cluster") as caught:
        world.follow(link=link).until()
    assert "s3cret" not in str(caught.value)


def test_nothing_is_pruned_before_every_list_has_arrived(world, saved, short_patience):
    role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/headroom-dispatcher"
    rules = world.get(role)["rules"]
    world.callback(world.patch, role, rules=rules)
    world.patch(role, rules=[each for each in rules if "endpointslices" not in each["resources"]])
    slices = "/apis/discovery.k8s.io/v1/endpointslices"
    as_node = {"Authorization": f"Bearer {saved.link.token_file.read_text()}"}
    wait_for(lambda: world.server.http.get(slices, headers=as_node).status_code == 403)
    source = world.follow()
    source.until(lambda d: "forbidden" in d.problems.get("kubernetes", ""))
    world.patch(role, rules=rules)
    source.until(lambda d: not d.problems)
    assert all(each.services[world.key("web")].backends for each in source.published)


def test_a_silent_watch_times_out_shows_as_stale_and_lists_again(world, monkeypatch):
    monkeypatch.setattr(source_module, "_PATIENCE", 60)  # A first list may miss the short timeout.
    world.service("web", vips=[VIP])
    source = world.follow(pace=Pace(watch=1, timeout=2, retry=0.3))
    source.until()
    source.link.silence()
    world.slice("web", endpoint("a", "10.244.1.5"))
    desired = source.until(lambda d: "stale since" in d.problems.get("kubernetes", ""))
    assert world.key("web") in desired.services
    source.link.restore()
    source.backends(world.key("web"), "a")
    source.until(lambda d: not d.problems)


def test_a_watch_from_a_version_that_is_gone_lists_again(world):
    link, mirrors, faults, lists = world.server.link(), [], [], []

    class Forgetful(Mirror):
        """Its first watch starts from before the custom kind's history does."""

        async def _list(self):
            await super()._list()
            lists.append(set(self.items))

        async def _watch(self):
            if not mirrors:
                mirrors.append(self)
                world.address_pool("missed", "192.0.2.0/28")
                self._version = "1"
            await super()._watch()

    async def follow():
        async with Api.from_kubeconfig(str(link.kubeconfig)) as api:
            note = lambda *_: faults.append(mirror.fault)  # noqa: E731
            mirror = Forgetful(api, ADDRESS_POOLS, dict, note, note, pace=QUICK)
            await mirror.run()

    world.callback(Background(follow()).stop)
    wait_for(lambda: len(lists) == 2)
    assert lists[1] - lists[0] == {"missed"}
    assert not any(faults)


def test_an_object_that_cannot_be_read_harms_no_other(world, monkeypatch, caplog):
    parse = Node.parse
    monkeypatch.setattr(
        Node, "parse", lambda raw: parse({} if raw["metadata"]["name"] == "odd" else raw)
    )
    world.node("odd")
    world.service("web", vips=[VIP])
    assert world.follow().until().services
    assert "cannot read odd of nodes" in caplog.text


def test_a_long_list_comes_in_pages(world, monkeypatch):
    monkeypatch.setattr("dispatcher.sources.kubernetes.mirror._PAGE", 2)
    for number in range(5):
        world.service(f"web-{number}", vips=[f"192.0.2.{number + 1}"])
    source = world.follow()
    source.until()
    assert len(source.published[0].services) == 5


def test_a_rotated_token_is_picked_up(world):
    link = world.server.link(account="headroom-dispatcher")
    fresh = link.token_file.read_text()
    account = f"/api/v1/namespaces/{world.namespace}/serviceaccounts/default"
    expired = world.server.account_token("default", world.namespace)
    world.server.request("DELETE", account)
    link.token_file.write_text(expired)
    world.service("web", vips=[VIP])
    (world.directory / "state/kubernetes").mkdir(parents=True)
    (world.directory / "state/kubernetes/node.json").write_text('{"version": 1, "data": {}}')
    source = world.follow(link=link)
    source.until(lambda d: "Unauthorized" in d.problems.get("kubernetes", ""))
    link.token_file.write_text(fresh)
    source.until(lambda d: d.services and not d.problems)

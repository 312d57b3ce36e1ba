"""Two Envoys share limits and events through a real cluster, while its slot moves and its primary dies."""

import contextlib
import itertools
import json
import os
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Response, Upstream, bucket, by_path, free_port, statuses, wait_until
from harness.cli import rendered
from harness.events import PROGRAMS, THROTTLED, Tool, listed, listener_for_events, new_tool, send
from harness.fleet import SECRET, environment, new_key, settings, spread
from harness.redis_cluster import PASSWORD, Cluster, Node, envoy_clusters
from harness.status import OPERATOR, STATUS

KEY = ["header:x-key"]
LIMITS = {
    "twelve": bucket(12, key=KEY),
    "leased": bucket(200, key=KEY),
    "window": {"key": KEY, "usage": {"limit": 100000, "window": "1h"}},
    "gate": {"key": KEY, "upstream": {"max_wait": "0s"}},
    "hooks": {"key": ["header:x-tool"], "upstream": {"release_rate": 1000, "defer": {}}},
}
FLEET = {"cluster_mode": True, "nodes_cluster": "redis-nodes", "replicas": 2}
LOGIN = {"username": "tidegate", "password_env": "PASSWORD"}


def policy(**fleet):
    fields = {name: value for name, value in (FLEET | LOGIN | fleet).items() if value is not None}
    return by_path(LIMITS, fleet=settings(**fields), status=STATUS, usage_path="/usage")


@pytest.fixture(scope="module")
def ports():
    return [free_port() for _ in range(6)]


@pytest.fixture(scope="module")
def upstream():
    upstream = Upstream()
    yield upstream
    upstream.stop()


def start_proxy(start, ports, **options):
    listener = listener_for_events() | {"vm": environment(PASSWORD=PASSWORD)}
    return start(policy(), clusters=envoy_clusters(ports), workers=2, **listener, **options)


@pytest.fixture(scope="module")
def envoys(start_shared_envoy, ports, upstream):
    return [start_proxy(start_shared_envoy, ports, upstream=upstream) for _ in range(2)]


@pytest.fixture(scope="module", params=PROGRAMS)
def cluster(request, tmp_path_factory, ports):
    with Cluster(tmp_path_factory.mktemp("cluster"), ports) as cluster:
        cluster.start(request.param)
        cluster.program = request.param
        yield cluster


def is_shared(proxies):
    key = new_key()
    replies = [proxy.request("/twelve", key) for proxy in proxies]
    return [(it.status, it.headers["x-ratelimit-remaining"]) for it in replies] == [(200, "11"), (200, "10")]


def takes_events(proxy):
    return set(proxy.repeat(12, "/.tidegate/events?limit=hooks", OPERATOR)) == {200}


def join(proxies, **fleet):
    for proxy in proxies:
        proxy.update(policy(**fleet))
    wait_until(lambda: is_shared(proxies) and all(map(takes_events, proxies)), proxies[0].log)


class Load:
    """Requests for every kind of limit, one at a time for each kind, on the two proxies in turn."""

    def __init__(self, proxies, upstream):
        self.proxies, self.tool, self.is_over = proxies, Tool(), False
        self.held, self.free, self.throttles = new_tool(), new_tool(), True
        self.keys = {name: new_key() for name in ["twelve", "leased", "window", "gate"]}
        self.counted = [new_key() for _ in range(500)]
        self.replies = {name: [] for name in [*self.keys, "counted", "look", "held", "free"]}
        upstream.handler = self._answer

    def _answer(self, arrival):
        is_held = arrival.headers["x-tool"] == self.held and self.throttles
        if arrival.headers["x-key"] == self.keys["gate"]["x-key"]:
            return Response(429, {"retry-after": "600"})
        return THROTTLED if is_held else self.tool(arrival)

    def _request(self, kind, proxy, number):
        if kind in self.keys:
            return proxy.request(f"/{kind}", self.keys[kind])
        if kind == "counted":
            return proxy.request("/twelve", self.counted[number // 10])
        if kind == "look":
            return proxy.request("/usage", self.keys["twelve"])
        return send(proxy, getattr(self, kind), number)

    def _run(self, kind):
        for number, proxy in zip(range(5000), itertools.cycle(self.proxies)):
            if self.is_over:
                return
            self.replies[kind].append(self._request(kind, proxy, number))
            time.sleep(0.002 if kind == "leased" else 0.03)

    def goes_on(self):
        """Waits until each kind has had a few more answers."""
        before = {kind: len(replies) for kind, replies in self.replies.items()}
        wait_until(lambda: all(len(self.replies[it]) >= before[it] + 14 for it in before), "more answers")

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(len(self.replies)) as pool:
            threads = [pool.submit(self._run, kind) for kind in self.replies]
            try:
                self.goes_on()
                yield self
                self.goes_on()
            finally:
                self.is_over = True
        for thread in threads:
            thread.result()

    def statuses(self, kind):
        return statuses(self.replies[kind])

    def charges(self):
        """For each counted key, the requests sent and what the store has charged."""
        sent = len(self.replies["counted"])
        for index, first in enumerate(range(0, sent, 10)):
            left = self.proxies[0].standing("twelve", self.counted[index])["remaining"]
            yield min(10, sent - first), 12 - left

    def delivered(self):
        """The numbers of the held events, as each first arrived after the throttle."""
        self.throttles = False
        wait_until(lambda: listed(self.proxies[0], "limit=hooks")["deferred"] == 0, "the events", timeout=60)
        return list(dict.fromkeys(self.tool.numbers(self.held)))

    def assert_no_5xx(self):
        expected = {"window": {200}, "gate": {429}, "look": {200}, "held": {202}, "free": {200}}
        for kind in self.replies:
            assert set(self.statuses(kind)) <= expected.get(kind, {200, 429}), kind
        assert self.statuses("twelve")[200] == 12


def test_a_namespace_has_one_slot_and_one_count(cluster, envoys):
    join(envoys)
    assert statuses(spread(envoys, [20, 20], "/twelve", new_key())) == {200: 12, 429: 28}
    owner = cluster.owner(cluster.slot())
    names = {node: node.client.keys() for node in cluster.nodes if node.is_primary()}
    assert [node for node in names if names[node]] == [owner]
    assert all(name.startswith(b"tidegate:1:{default}:") for name in names[owner])
    # A proxy may have called before the user was made.
    assert [entry for entry in owner.client.acl_log() if entry["reason"] != "auth"] == []


def test_the_rendered_config_finds_each_namespace_on_its_own_primary(cluster, upstream, tmp_path):
    owner = cluster.owner(cluster.slot("b"))
    seed = cluster.other_primary(owner)
    own = {"namespace": "b", "fleet": settings(**FLEET), "limits": {"a": bucket(3)}}
    (tmp_path / "policy.json").write_text(json.dumps(own))
    upstream.handler, variables = Tool(), os.environ | {"TIDEGATE_SECRET": SECRET}
    with rendered(
        tmp_path, "policy.json", upstream, f"--redis=127.0.0.1:{seed.port}", env=variables
    ) as envoy:
        assert envoy.repeat(4, "/") == [200, 200, 200, 429]
    assert owner is not cluster.owner(cluster.slot())
    assert owner.client.delete(*owner.client.keys("tidegate:1:{b}:*")) > 0


def test_a_slot_moves_under_load_and_every_count_stays_exact(cluster, envoys, upstream):
    join(envoys)
    slot = cluster.slot()
    with Load(envoys, upstream).running() as load, cluster.moving(slot) as source:
        before = source.errors("ASK") + source.errors("TRYAGAIN")
        wait_until(lambda: source.errors("ASK") + source.errors("TRYAGAIN") > before + 20, "calls to wait")
    load.assert_no_5xx()
    assert all(sent == charged for sent, charged in load.charges())
    assert load.statuses("leased")[200] <= 200
    used = len(load.replies["window"])

    def counted():
        return envoys[1].standing("window", load.keys["window"])["used"]

    wait_until(
        lambda: counted() == used, lambda: f"a usage of {used}, not {counted()}:\n{envoys[0].log()}", 5
    )
    assert load.delivered() == list(range(len(load.replies["held"])))
    assert listed(envoys[1], "limit=hooks")["failed"] == 0


def test_a_pause_of_writes_is_a_short_outage_that_charges_nothing_twice(cluster, envoys, upstream):
    """Valkey's move of a whole slot ends in one, and so does a planned failover."""
    join(envoys, on_failure="local")
    slot = cluster.slot()
    source = cluster.owner(slot)
    with Load(envoys, upstream).running() as load:
        if cluster.program == "valkey-server":
            target = cluster.other_primary(source)
            source.cluster("MIGRATESLOTS", "SLOTSRANGE", slot, slot, "NODE", target.id)
        else:
            target = cluster.replica(source)
            target.cluster("FAILOVER")
        cluster.wait_for_owner(slot, target)
        wait_until(lambda: is_shared(envoys), envoys[0].log, timeout=5)
    load.assert_no_5xx()
    assert all(charged <= sent for sent, charged in load.charges())
    assert load.delivered() == list(range(len(load.replies["held"])))


def test_the_fleet_shares_again_soon_after_a_replica_takes_over(cluster, envoys, upstream):
    join(envoys, timeout="500ms", on_failure="local")
    primary = cluster.owner(cluster.slot())
    replica, in_outage = cluster.replica(primary), new_key()
    with Load(envoys, upstream).running() as load:
        # Redis answers before its replica has a write, so a failover may lose the last moment's.
        replicated = len(load.replies["held"])
        with primary.client.pipeline(transaction=False) as commands:
            assert commands.set("{default}mark", 1).wait(1, 20000).execute() == [True, 1]
        cluster.kill(primary)
        unsure = set(range(replicated, len(load.replies["held"]) + 1))
        passed = statuses(spread(envoys, [16, 16], "/twelve", in_outage))[200]
        wait_until(replica.is_primary, "the promotion")
        wait_until(lambda: is_shared(envoys), envoys[0].log, timeout=5)
    load.assert_no_5xx()
    assert all(charged <= sent for sent, charged in load.charges())
    # The bucket, and one local share for each proxy.
    passed += statuses(spread(envoys, [16, 16], "/twelve", in_outage)).get(200, 0)
    assert 12 <= passed <= 12 + 2 * 6
    assert load.statuses("leased")[200] <= 200 + 2 * 100
    assert envoys[1].standing("window", load.keys["window"])["used"] <= len(load.replies["window"])
    sure = [number for number in range(len(load.replies["held"])) if number not in unsure]
    assert [number for number in load.delivered() if number not in unsure] == sure


class Redirector(socketserver.ThreadingTCPServer):
    """Answers every call with `reply`, which no real cluster could be made to."""

    allow_reuse_address = True
    reply = b""

    def finish_request(self, envoy, _):
        while envoy.recv(65536):
            pass
        envoy.sendall(b"+OK\r\n-" + self.reply + b"\r\n+OK\r\n")


def wait_for_cause(proxy, words):
    def health():
        return proxy.request("/.tidegate/status.json", OPERATOR).json()["fleet"]

    def is_named(seen):
        return seen["state"] == "down" and words in seen["error"]

    wait_until(lambda: is_named(health()), lambda: str(health()))
    wait_until(lambda: words in proxy.log(), proxy.log)


def test_bad_redirects_are_named_and_one_endpoint_needs_no_nodes_cluster(start_envoy, tmp_path):
    port = free_port()
    with Redirector(("127.0.0.1", port), None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        proxy = start_proxy(start_envoy, [port])
        itself = f"MOVED 1 127.0.0.1:{port}"
        for reply, nodes, words in [
            ("MOVED 1 127.0.0.1:99999", "redis-nodes", "not IP:PORT: MOVED 1 127.0.0.1:99999"),
            (itself, "redis-nodes", "redirect in a loop"),
            (itself, None, "needs `nodes_cluster`"),
        ]:
            server.reply = reply.encode()
            proxy.update(policy(timeout="500ms", on_failure="local", nodes_cluster=nodes))
            wait_for_cause(proxy, words)
            assert proxy.repeat(7, "/twelve", new_key()) == [200] * 6 + [429]
        server.shutdown()
    with Node(tmp_path / "node", port) as node:
        node.join("redis-server")
        node.cluster("ADDSLOTSRANGE", 0, 16383)
        join([proxy, proxy], nodes_cluster=None)
        assert proxy.repeat(13, "/twelve", new_key()) == [200] * 12 + [429]

"""Two proxies and 1,000 signed events, on Redis and on Valkey: whatever breaks, none that got 202 is lost."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest

from harness import RESET, Response, Upstream, bucket, free_port, wait_until
from harness.events import (
    MIB,
    PROGRAMS,
    THROTTLED,
    Tool,
    deferring,
    listed,
    new_tool,
    send,
    signature,
    start_proxy,
    wait_for_store,
)
from harness.fleet import Store

KEYS, EACH = 10, 100
DURABLE = ["--appendonly", "yes", "--appendfsync", "everysec"]
# A delivery that the upstream is silent on must outlast what a test does meanwhile.
POLICY = deferring(probe_timeout="60s")


class Story:
    """A sender for each key, which sends in order through any proxy that is up, during a throttle."""

    def __init__(self, proxies, store):
        self.proxies, self.up, self.store = proxies, list(proxies), store
        self.tool = proxies[0].upstream.handler = Tool()
        self.tool.refusal = THROTTLED
        self.acknowledged = {new_tool(): [] for _ in range(KEYS)}
        # The statuses of sends that did not get 202. None is for no answer.
        self.mishaps = []
        self._is_over = False

    def _send_all(self, key):
        own = self.acknowledged[key]
        for number in itertools.count():
            if len(own) == EACH or self._is_over:
                return
            reply = None
            if up := list(self.up):
                with contextlib.suppress(OSError, HTTPException):
                    reply = send(up[number % len(up)], key, number, MIB if len(own) % 50 == 30 else 2000)
            if reply and reply.status == 202:
                own.append((reply.headers["x-tidegate-event"], number))
            else:
                self.mishaps.append(reply and reply.status)
                time.sleep(0.1)

    def store_all(self, fault=lambda: None):
        """`fault` comes as the first large events are being stored."""
        with ThreadPoolExecutor(KEYS) as pool:
            senders = [pool.submit(self._send_all, key) for key in self.acknowledged]
            try:
                wait_until(lambda: max(map(len, self.acknowledged.values())) >= 30, lambda: self.mishaps)
                fault()
                for sender in senders:
                    sender.result(90)
            finally:
                self._is_over = True
        assert self.tool.accepted == []

    @contextlib.contextmanager
    def part_way(self):
        """Ends the throttle. Inside, each key has an event that the upstream has taken and not answered."""
        upstream, tool, silent = self.proxies[0].upstream, self.tool, set()

        def handler(arrival):
            key = arrival.headers["x-tool"]
            tool.is_silent = tool.is_silent or len(tool.accepted) == 60
            if tool.is_silent:
                silent.add(key)
            return tool(arrival)

        upstream.handler, tool.refusal = handler, None
        try:
            wait_until(lambda: len(silent) == KEYS, "a delivery on every key")
            upstream.handler = tool
            yield
        finally:
            tool.is_silent = False

    def kill(self, *proxies):
        for proxy in proxies:
            self.up.remove(proxy)
            proxy.stop()

    def revive(self):
        down = [proxy for proxy in self.proxies if proxy not in self.up]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda proxy: proxy.launch(), down))
        self.up += down

    def finish(self):
        """Checks that all arrive, whole, in order and with no traffic. Gives the number of repeats."""
        self.tool.refusal = None
        wanted = {id for own in self.acknowledged.values() for id, _ in own}
        assert len(wanted) == KEYS * EACH

        def missing():
            return wanted - {arrival.headers["x-tidegate-event"] for arrival in list(self.tool.accepted)}

        wait_until(lambda: not missing(), lambda: f"{len(missing())} events", timeout=60)
        wait_for_store(self.up)
        wait_until(lambda: listed(self.up[0]) == {"deferred": 0, "failed": 0, "events": []}, "an empty store")
        arrived = {key: [] for key in self.acknowledged}
        for arrival in self.tool.accepted:
            headers = arrival.headers
            assert headers["x-signature"] == signature(arrival.body)
            arrived[headers["x-tool"]].append((headers["x-tidegate-event"], int(headers["x-number"])))
        repeats = 0
        for key, events in arrived.items():
            firsts = list(dict.fromkeys(events))
            # One whose sender got no answer may have been stored as well.
            assert [event for event in firsts if event[0] in wanted] == self.acknowledged[key]
            assert len({number for _, number in firsts}) == len(firsts), "a repeat has another id"
            repeats += len(events) - len(firsts)
        return repeats


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module", params=PROGRAMS)
def store(request, tmp_path_factory, port):
    with Store(tmp_path_factory.mktemp("store"), port) as store:
        store.restart = lambda: store.start(*DURABLE, program=request.param)
        store.restart()
        yield store


@pytest.fixture(scope="module")
def proxies(start_shared_envoy, port):
    upstream, address = Upstream(), Store(None, port)
    yield [start_proxy(start_shared_envoy, address, POLICY, upstream=upstream, workers=2) for _ in range(2)]
    upstream.stop()


@pytest.fixture
def story(proxies, store):
    store.client.flushall()
    wait_for_store(proxies)
    story = Story(proxies, store)
    yield story
    story.revive()
    proxies[0].upstream.renew()


def test_with_no_fault_each_gets_202_and_arrives_once_in_its_keys_order(story):
    def total(stat):
        return sum(proxy.count(stat, "events") for proxy in story.proxies)

    before = [total("events_stored"), total("events_delivered")]
    story.store_all()
    assert story.mishaps == []
    for proxy in story.proxies:
        proxy.wait_for_count(KEYS * EACH, "events_backlog", "events")
        assert proxy.count("events_bytes", "events") > 20 * MIB
    assert story.finish() == 0
    assert len(story.tool.accepted) == KEYS * EACH
    assert [total("events_stored"), total("events_delivered")] == [count + KEYS * EACH for count in before]
    assert story.store.client.keys("*:events:stream:*") == []


def test_one_proxy_is_killed_while_storing_and_one_while_delivering(story):
    story.store_all(lambda: story.kill(story.proxies[0]))
    # The survivor takes every queue, so that the other has to take them from it.
    with story.part_way():
        story.revive()
        story.kill(story.proxies[1])
    assert story.finish() >= KEYS


def test_both_are_killed_while_storing_and_while_delivering_and_one_with_no_traffic_finishes(story):
    def kill_both():
        story.kill(*story.proxies)
        story.revive()

    story.store_all(kill_both)
    assert None in story.mishaps
    with story.part_way():
        story.kill(*story.proxies)
    story.revive()
    assert story.finish() >= KEYS


def test_the_store_is_killed_and_restarted_while_storing_and_while_delivering(story):
    def outage():
        story.store.stop()
        wait_until(lambda: 503 in story.mishaps, "a sender to be refused")
        story.store.restart()

    story.store_all(outage)
    assert set(story.mishaps) == {503}
    with story.part_way():
        story.store.stop()
    time.sleep(0.5)
    story.store.restart()
    story.finish()


def test_the_policy_is_updated_while_storing_and_while_delivering(story):
    def update(policy):
        for proxy in story.proxies:
            proxy.update(policy)

    other = deferring({"max_attempts": 20}, {"more": bucket(10**6)}, release_rate=500, probe_timeout="60s")
    story.store_all(lambda: update(other))
    assert story.mishaps == []
    with story.part_way():
        update(POLICY)
    story.finish()


def test_the_upstream_throttles_again_then_fails_then_drops_connections(story):
    upstream, tool = story.proxies[0].upstream, story.tool
    story.store_all()
    troubles = {key: {20: THROTTLED, 40: Response(500), 60: RESET} for key in story.acknowledged}

    def handler(arrival):
        return troubles[arrival.headers["x-tool"]].pop(int(arrival.headers["x-number"]), None) or tool(
            arrival
        )

    upstream.handler = handler
    assert story.finish() == 0
    # A throttle costs no attempt.
    again = [it.headers["x-number"] for it in tool.accepted if it.headers["x-tidegate-attempt"] != "1"]
    assert sorted(again) == ["40"] * KEYS + ["60"] * KEYS

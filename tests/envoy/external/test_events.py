"""Deferred events on one proxy: what is stored, what is answered, and what arrives."""

import secrets

import pytest

from harness import Response, bucket, free_port, wait_until
from harness.events import MIB, Tool, body_of, deferring, listed, send, signature, start_proxy
from harness.fleet import Store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("redis"), free_port()) as store:
        store.start()
        yield store


@pytest.fixture(scope="module")
def proxy(start_shared_envoy, store):
    by_number = bucket(1, key=["header:x-once"], on_missing_key="skip")
    return start_proxy(start_shared_envoy, store, deferring(more_limits={"once": by_number}))


@pytest.fixture
def tool(proxy):
    proxy.upstream.handler = Tool()
    return proxy.upstream.handler


@pytest.fixture
def key():
    return f"tool-{secrets.token_hex(4)}"


@pytest.mark.parametrize("size", [0, 200, MIB])
def test_the_first_to_be_throttled_and_those_after_it_get_202_and_arrive_in_order(proxy, tool, key, size):
    assert send(proxy, key, 0, size).status == 200
    tool.throttle(2)
    replies = [send(proxy, key, number, size) for number in range(1, 5)]
    assert [reply.status for reply in replies] == [202] * 4
    ids = [reply.headers["x-tidegate-event"] for reply in replies]
    assert [(reply.json()["id"], reply.json()["state"]) for reply in replies] == [(id, "deferred") for id in ids]
    wait_until(lambda: len(tool.accepted) == 5, "the events")
    assert tool.numbers(key) == [0, 1, 2, 3, 4]
    late = tool.accepted[1:]
    assert [(it.headers["x-tidegate-event"], it.headers["x-tidegate-attempt"]) for it in late] == [
        (id, "1") for id in ids
    ]
    assert [(it.method, it.path) for it in late] == [("POST", f"/hooks?n={number}") for number in range(1, 5)]
    wait_until(lambda: listed(proxy)["deferred"] == 0, "the queue to be empty")
    assert send(proxy, key, 5, size).status == 200


def test_a_body_of_unknown_length_is_kept_and_one_over_max_body_passes_only_an_open_gate(proxy, tool, key):
    def chunked(number, size):
        body = body_of(number, size)
        headers = {"x-tool": key, "x-number": str(number), "x-signature": signature(body)}
        return proxy.request("/", headers, method="POST", body=[body[:70_000], body[70_000:]])

    assert [chunked(0, 3 * MIB).status, send(proxy, key, 1, 3 * MIB).status] == [200, 200]
    tool.throttle(2)
    assert [chunked(2, MIB).status, chunked(3, MIB).status] == [202, 202]
    refusal = chunked(4, MIB + 1)
    assert (refusal.status, "max_body" in refusal.json()["detail"]) == (429, True)
    assert refusal.retry_after >= 1
    wait_until(lambda: len(tool.accepted) == 4, "the events")
    assert tool.numbers(key) == [0, 1, 2, 3]


def test_other_limits_judge_an_event_first_and_other_methods_wait(proxy, tool, key):
    tool.throttle(2)
    assert send(proxy, key, 0).status == 202
    assert [send(proxy, key, number, MIB, **{"x-once": key}).status for number in [1, 2]] == [202, 429]
    upload = body_of(3, 5 * MIB)
    headers = {"x-tool": key, "x-number": "3", "x-signature": signature(upload)}
    assert proxy.request("/", headers, method="PUT", body=upload).status == 200
    wait_until(lambda: len(tool.accepted) == 3, "the events")
    assert sorted(tool.numbers(key)) == [0, 1, 3]


def test_a_response_that_closes_the_gate_but_served_the_request_is_passed_on(proxy, key):
    proxy.upstream.handler = lambda _: Response(201, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "1"})
    assert send(proxy, key, 0).status == 201
    assert send(proxy, key, 1).status == 202
    wait_until(lambda: listed(proxy)["deferred"] == 0, "the event")
    arrived = [it.headers["x-number"] for it in proxy.upstream.arrivals if it.headers["x-tool"] == key]
    assert arrived == ["0", "1"]

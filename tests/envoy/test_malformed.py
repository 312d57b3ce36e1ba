"""Malformed requests and responses are limited as usual, and trap nothing."""

import random

import pytest

from harness import DIRECT, NATIVE, Request, bucket
from harness.credentials import bearer, jwt_authn
from harness.http2 import Http2

SOURCES = ["ip", "ip:x-client", "method", "host", "path", "header:x-key", "query:key", "cookie:key"]
SOURCES += ["jwt:a.b", "peer", "route", "property:request.useragent"]
# The native module refuses a policy with an attribute that Envoy lacks.
SOURCES += ["property:filter_state.no-such-thing" if NATIVE else "property:no.such.thing"]
CAPACITY = 1_000_000


@pytest.fixture(scope="module")
def envoy(start_shared_envoy):
    """Reads every source from every request, and counts them all in `total`."""
    limits = {
        f"k{n}": bucket(CAPACITY, key=[source], fold_case=n % 2 == 0) for n, source in enumerate(SOURCES)
    }
    rules = [
        {"limits": ["total", *limits], "continue": True},
        {"match": [{"path": "/a/{id}/{*rest}"}], "limits": ["captured"]},
        {"match": [{"host": "*.example.org"}, {"ip:x-client": "10.0.0.0/8"}, {"jwt:a": "x"}], "limits": []},
    ]
    limits["total"] = bucket(CAPACITY, cost={"header": "x-cost"})
    limits["captured"] = bucket(CAPACITY, key=["path:id", "path:rest"])
    policy = {"limits": limits, "rules": rules, "dialects": ["x-ratelimit", "ietf"], "filter_state": "all"}
    policy["usage_path"] = "/usage"
    return start_shared_envoy(policy, before=[jwt_authn()], routes=[DIRECT | {"match": {"prefix": "/a/"}}])


def spent(envoy):
    return CAPACITY - envoy.standing("total")["remaining"]


def assert_limited(envoy, send):
    before = spent(envoy)
    reply = send()
    assert (reply.status, reply.headers["x-ratelimit-limit"]) == (200, str(CAPACITY))
    assert spent(envoy) == before + 1


@pytest.mark.parametrize(
    "name", ["x-key", "x-client", "cookie", "user-agent", "authorization", "content-type", "x-other"]
)
@pytest.mark.parametrize(
    "value",
    [b"\xff\xfe\xc3", b"key=\xe2\x82; \xff", b",;=,;=", b'key="', b"[::", b"x" * 50_000],
    ids=lambda value: repr(value[:10]),
)
def test_any_header_value_is_limited_as_usual(envoy, name, value):
    assert_limited(envoy, lambda: envoy.request("/", {name: value}))


@pytest.mark.parametrize(
    "path",
    [
        "/a/%ff%fe/%c3",
        "/a/%/%4/%zz",
        "/a/%00/%0d%0a",
        "/a/%C4%B0/%E1%BA%9E",
        "/a/{id}/{*rest}",
        "/../../..",
        "/;/;;/..;/",
        "/?key=%ff&%=%&&==",
        "/a/" + "b/" * 10_000,
        "/" + "../" * 10_000,
        "/?" + "x=1&" * 10_000,
    ],
    ids=lambda path: path[:20],
)
def test_any_path_is_limited_as_usual(envoy, path):
    assert_limited(envoy, lambda: envoy.request(path))


def test_a_path_that_is_not_utf8_is_limited_as_usual(envoy):
    # Envoy's HTTP/1.1 parser turns these away itself.
    with Http2(envoy) as client:
        assert_limited(envoy, lambda: client.request(b"/a/\xff\xfe/\xc3?key=\xff"))


@pytest.mark.parametrize("name", ["x-other", "x-cost", "x-ratelimit-remaining", "ratelimit", "retry-after"])
def test_a_response_header_that_is_not_utf8_is_limited_as_usual(envoy, name):
    assert_limited(envoy, lambda: envoy.request("/", {f"x-reply-header-{name}": b"\xff\xfe"}))


@pytest.mark.parametrize(
    "claim",
    [None, [], {}, [[None]], {"b": None}, {"b": {"c": []}}, {"b": [{}]}, {"b": 1e308}, {"b": "\0"}, {"": ""}],
    ids=repr,
)
def test_a_claim_of_any_shape_is_limited_as_usual(envoy, claim):
    assert_limited(envoy, lambda: envoy.request("/", bearer({"a": claim})))


@pytest.mark.parametrize(
    "data",
    [
        b"CONNECT example.com:443 HTTP/1.1\r\nhost: example.com:443\r\n\r\n",
        b"OPTIONS * HTTP/1.1\r\nhost: a\r\n\r\n",
        b"GET / HTTP/1.0\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\nhost: \r\n\r\n",
        b"GET / HTTP/1.1\r\nhost: [\r\n\r\n",
        b"GET / HTTP/1.1\r\nhost: \xff:\xff\r\n\r\n",
        b"GET /\xff HTTP/1.1\r\nhost: a\r\n\r\n",
        b"GET /#a HTTP/1.1\r\nhost: a\r\n\r\n",
        b"GET / HTTP/1.1\r\nhost: a\r\n" + b"x: y\r\n" * 500 + b"\r\n",
        b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 99999999999999999999\r\n\r\n",
        b"POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n",
        b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
    ],
    ids=lambda data: repr(data[:40]),
)
def test_a_request_that_envoy_may_answer_itself_leaves_the_filter_working(envoy, data):
    assert envoy.raw(data).startswith((b"HTTP/1.1 2", b"HTTP/1.1 4"))
    assert_limited(envoy, envoy.request)


def test_seeded_random_requests_are_all_limited(envoy):
    chance = random.Random(1)
    pieces = [*b'/ . .. % %2 %2f %2E %ff %00 ; ? & = key + : :: [ ] , " 1 10.0.0.1 ffff a { } *'.split()]

    def noise(*extra):
        return b"".join(chance.choices([*pieces, *extra], k=chance.randrange(12)))

    names = ["x-key", "x-client", "cookie", "user-agent"]
    requests = [
        Request(b"/a/" + noise(), {name: noise(b"\xff", b"\xc3", b" ") for name in names})
        for _ in range(3000)
    ]
    before = spent(envoy) + envoy.count("bad_request")
    replies = envoy.parallel(requests, connections=8)
    assert {reply.status for reply in replies} <= {200, 400}
    assert spent(envoy) + envoy.count("bad_request") == before + len(requests)

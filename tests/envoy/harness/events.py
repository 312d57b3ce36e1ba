"""Signed webhooks, a tool that throttles, and proxies that keep events for it."""

import hashlib
import hmac
import math
import time

from .fleet import environment, redis_cluster, settings
from .status import OPERATOR, STATUS
from .upstream import Response

MIB = 1 << 20
SIGNING_KEY = b"what a sender and its receiver share"


def deferring(defer=None, more_limits=None, **upstream):
    """A policy whose limit `events` keeps POSTs by `x-tool`."""
    limit = {"key": ["header:x-tool"], "upstream": {"release_rate": 1000, "defer": defer or {}} | upstream}
    return {"fleet": settings(replicas=2), "status": STATUS, "limits": {"events": limit} | (more_limits or {})}


def listener_for_events(max_body=MIB):
    """What `defer` needs of a listener, as options of `start_envoy` and `update`."""
    route = {"match": {"prefix": "/"}, "route": {"cluster": "upstream"}, "request_body_buffer_limit": max_body}
    return {"vm": environment(), "plugin": {"allow_on_headers_stop_iteration": True}, "routes": [route]}


def start_proxy(start_envoy, store, policy, **options):
    return start_envoy(policy, clusters=[redis_cluster(store.port)], **listener_for_events() | options)


def signature(body):
    return "sha256=" + hmac.new(SIGNING_KEY, bytes(body), hashlib.sha256).hexdigest()


def body_of(number, size):
    """Every byte value is in it, and no two events have the same."""
    return hashlib.shake_128(str(number).encode()).digest(size)


def send(proxy, tool, number, size=200, **headers):
    body = body_of(number, size)
    own = {"x-tool": tool, "x-number": str(number), "x-signature": signature(body)}
    return proxy.request(f"/hooks?n={number}", own | headers, method="POST", body=body)


def listed(proxy, query="limit=events"):
    reply = proxy.request(f"/.tidegate/events?{query}", OPERATOR)
    assert reply.status == 200, reply.body
    return reply.json()


class Tool:
    """An upstream's handler. It answers 429 until `throttle`'s time is up, and keeps what it accepts."""

    def __init__(self):
        self.reset, self.accepted = 0, []

    def throttle(self, seconds):
        self.reset = time.monotonic() + seconds

    def __call__(self, arrival):
        left = self.reset - time.monotonic()
        if left > 0:
            return Response(429, {"retry-after": str(math.ceil(left))})
        self.accepted.append(arrival)
        return Response()

    def numbers(self, tool):
        """Those of one key's events, as they arrived, each with its signature checked."""
        own = [arrival for arrival in self.accepted if arrival.headers["x-tool"] == tool]
        assert all(arrival.headers["x-signature"] == signature(arrival.body) for arrival in own)
        return [int(arrival.headers["x-number"]) for arrival in own]

"""The soak's policy, clients and upstream, and the ledger in which both ends write what they saw."""

import asyncio
import contextlib
import itertools
import select
import time
from dataclasses import dataclass, field
from http.client import HTTPResponse

from harness import DIRECT, RESET, Request, Response, by_path
from harness.fleet import settings
from harness.http2 import Http2
from soak import events

QUOTA = 10
BURST, RATE = 3, 8
SLOTS = 2
# What the limit `fair` has under each version of the policy in turn.
QUEUES = [
    {"max_wait": "2s", "share": ["header:x-tenant"], "weight": {"from": "header:x-tenant", "default": 1}},
    {"max_wait": "60ms", "share": ["header:x-tenant"]},
    {"max_wait": "2s"},
    {},
]
GATE_SECONDS = 0.4
FLOOD_CAPACITY = 5
DRAINED = {"x-key": "drained"}
UPLOAD = bytes(range(256)) * 64
PROXIED = ["quota", "paced", "usage", "slots", "fair", "gate"]
# How a request behaves, or has the upstream behave, and how often.
MANNERS = {"plain": 8, "http2": 2, "leaves": 2, "http2-leaves": 1, "uploads": 1, "reset": 1, "stall": 1}
# A client that stays must get this, or 429.
EXPECTED = {"plain": 200, "http2": 200, "uploads": 200, "reset": 503, "stall": 504, "throttled": 429}
ODD_PARTS = b'% %00 %2f %zz %c0%af .. / // ; ? & = # \\ " , : [ :: \xff \xc3 \t \x01 a q= 1e999 -1'.split(
    b" "
)

ROUTES = [
    {
        "match": {"safe_regex": {"regex": r"/\w+/stall/\d+"}},
        "route": {"cluster": "upstream", "timeout": "0.3s"},
    },
    {"match": {"safe_regex": {"regex": r"/\w+/[\w-]+/\d+"}}, "route": {"cluster": "upstream"}},
    DIRECT,
]


def policy(version, **fields):
    """Every version differs, in a way that keeps each limit's state."""
    user = ["header:x-user"]
    limits = {
        "quota": {"key": user, "bucket": {"capacity": QUOTA, "every": "1h", "stepped": True}},
        "paced": {"bucket": {"capacity": BURST, "refill": RATE, "every": "1s", "max_wait": "300ms"}},
        "usage": {"key": user, "usage": {"limit": QUOTA // 2, "window": "1m", "max_delay": "300ms"}},
        "slots": {"concurrency": {"max": SLOTS}},
        "fair": {"concurrency": {"max": SLOTS} | QUEUES[version % len(QUEUES)]},
        "gate": {"upstream": {"max_wait": "1s", "probe_timeout": "500ms"}},
        "flood": {
            "key": ["header:x-key"],
            "max_keys": 500,
            "bucket": {"capacity": FLOOD_CAPACITY, "every": "366d", "stepped": True},
        },
        "odd": {
            "key": ["path", "query:q", "cookie:q", "ip:x-real-ip | header:x-key"],
            "max_keys": 500,
            "usage": {"limit": 100, "window": "1s", "block_at": 100},
        },
        "parked": {"bucket": {"capacity": 1, "every": "1h", "max_wait": "24h"}},
    }
    # Only the events depend on Redis, so that its restarts leave the other counts exact.
    limits = {name: limit | {"scope": "local"} for name, limit in limits.items()} | {"events": events.LIMIT}
    labelled = {name: limit | {"label": f"{name}-{version}"} for name, limit in limits.items()}
    return by_path(labelled, fleet=settings(replicas=1), **fields)


@dataclass
class Entry:
    """One request. `status` stays None if its client left. Times are from `time.monotonic`."""

    limit: str
    manner: str
    user: int
    sent_at: float
    status: int | None = None
    ended_at: float | None = None
    arrivals: list = field(default_factory=list)
    answered_at: float | None = None


class Traffic:
    """Each method that takes `random` is one turn of one client."""

    def __init__(self, envoy):
        self.envoy = envoy
        self.ledger, self.webhooks = {}, events.Webhooks(envoy)
        self.flooded = self.malformed = 0
        self._numbers = itertools.count()
        envoy.upstream.handler = self._answer

    async def _answer(self, arrival):
        if "x-tool" in arrival.headers:
            return self.webhooks.answer(arrival)
        entry = self.ledger[arrival.path]
        await asyncio.sleep({"stall": 10}.get(entry.manner, 0.05 if entry.limit in ("slots", "fair") else 0))
        entry.answered_at = time.monotonic()
        if entry.manner == "throttled":
            return Response(429, {"retry-after-ms": round(GATE_SECONDS * 1000)})
        return RESET if entry.manner == "reset" else Response()

    def entries(self):
        """The ledger, with each request's arrivals. Call it once, when the clients have stopped."""
        for arrival in self.envoy.upstream.arrivals:
            if "x-tool" not in arrival.headers:
                self.ledger[arrival.path].arrivals.append(arrival)
        return list(self.ledger.values())

    def call(self, limit, random):
        manners = MANNERS | ({"throttled": 2} if limit == "gate" else {})
        [manner] = random.choices(list(manners), list(manners.values()))
        path, now = f"/{limit}/{manner}/{next(self._numbers)}", time.monotonic()
        # A new user every few seconds, so that the edge of a quota is crossed again and again.
        entry = self.ledger[path] = Entry(limit, manner, int(now / 3), now)
        headers = {"x-user": entry.user, "x-tenant": random.choice([1, 1, 1, 2, 3])}
        if manner == "uploads":
            entry.status = self._upload_slowly(Request(path, headers, "POST", UPLOAD))
        elif manner == "leaves":
            with self.envoy.connect() as connection:
                connection.sendall(Request(path, headers).encode())
                time.sleep(random.uniform(0, 0.1))
        elif manner == "http2-leaves":
            with Http2(self.envoy) as client:
                client.start(path, headers)
                time.sleep(random.uniform(0, 0.1))
        else:
            with Http2(self.envoy) if manner == "http2" else contextlib.nullcontext(self.envoy) as client:
                entry.status = client.request(path, headers).status
        entry.ended_at = time.monotonic()

    def _upload_slowly(self, request):
        data = request.encode()
        with self.envoy.connect() as connection:
            for start in range(0, len(data), 2048):
                connection.sendall(data[start : start + 2048])
                # A refusal does not wait for the rest.
                if select.select([connection], [], [], 0.04)[0]:
                    break
            with HTTPResponse(connection) as response:
                response.begin()
                return response.status

    def flood(self, random):
        with Http2(self.envoy) as client:
            with client.corked():
                streams = [client.start("/flood", {"x-key": random.getrandbits(64)}) for _ in range(100)]
            assert {stream.reply().status for stream in streams} <= {200, 429}
        self.flooded += len(streams)
        assert self.envoy.request("/flood", DRAINED).status == 429, "the flood freed a drained key"

    def send_malformed(self, random):
        def odd():
            return b"".join(random.choices(ODD_PARTS, k=random.choice([1, 2, 3, 5, 200])))

        names = random.choices(["x-key", "x-real-ip", "cookie", "x-forwarded-for", "content-type"], k=2)
        request = Request(b"/odd/%" + odd(), [(name, odd()) for name in names])
        assert self.envoy.request(request.path, request.headers).status < 500, request
        self.malformed += 1

"""The paid-plans policy on three Envoys and one Redis, with Ethernet's segment size between them."""

import calendar
import datetime
import secrets
import struct
import time
from collections import Counter
from urllib.parse import urlencode

import pytest
import yaml

from harness import (
    DIRECT,
    POLICIES,
    Request,
    Response,
    Upstream,
    cluster,
    free_port,
    statuses,
    typed,
    wait_until,
)
from harness.credentials import bearer, jwt_authn
from harness.events import distant_redis
from harness.fleet import Store, environment, settings, spread
from harness.status import OPERATOR, STATUS

SHIPPED = (POLICIES / "paid-plans.yaml").read_text()
NOW = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
CYCLE_START = NOW - datetime.timedelta(days=3)


def policy(text=SHIPPED):
    """With a status page. A busy machine must not pass for an outage."""
    return yaml.safe_load(text) | {"status": STATUS, "fleet": settings()}


def a_month_after(start):
    year, month = start.year + start.month // 12, start.month % 12 + 1
    return start.replace(year, month, min(start.day, calendar.monthrange(year, month)[1])).timestamp()


def authorize(arrival):
    """An authorization service whose API keys are ORG/QUOTA."""
    org, quota = arrival.headers["authorization"].split("/")
    return Response(
        200, {"org": org, "quota": quota, "rate": "10000", "cycle_start": CYCLE_START.isoformat()}
    )


def ext_authz():
    names = {"patterns": [{"exact": name} for name in ["org", "quota", "rate", "cycle_start"]]}
    service = {
        "server_uri": {"uri": "http://authz", "cluster": "authz", "timeout": "30s"},
        "authorization_response": {"dynamic_metadata_from_headers": names},
    }
    config = typed("envoy.extensions.filters.http.ext_authz.v3.ExtAuthz", http_service=service)
    return {"name": "envoy.filters.http.ext_authz", "typed_config": config}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("store"), free_port()) as store:
        store.start()
        yield store


@pytest.fixture(scope="module")
def envoys(start_shared_envoy, store):
    def handler(arrival):
        return Response() if arrival.path.startswith("/.tidegate") else authorize(arrival)

    authz = Upstream(handler)
    options = {"vm": environment(), "routes": [DIRECT], "before": [jwt_authn()], "workers": 2}
    clusters = [distant_redis(store.port), cluster("authz", authz.port)]
    yield [start_shared_envoy(policy(), clusters=clusters, **options) for _ in range(3)]
    authz.stop()


def serve(envoys, policy, authentication=None):
    for envoy in envoys:
        wanted = [authentication or jwt_authn()]
        if (envoy.listener.policy, envoy.listener.before) != (policy, wanted):
            envoy.update(policy, before=wanted)
    return envoys


@pytest.fixture
def fleet(envoys):
    return serve(envoys, policy())


def new_org():
    return f"org-{secrets.token_hex(4)}"


def token(org, quota, **claims):
    return bearer(
        {"org": org, "quota": quota, "rate": 10000, "cycle_start": int(CYCLE_START.timestamp())} | claims
    )


def operate(envoy, route, query=None, method="GET", limit="monthly"):
    reply = envoy.request(
        f"/.tidegate/{route}?{urlencode({'limit': limit} | (query or {}))}", OPERATOR, method
    )
    assert reply.status == 200, reply.body
    return reply.json()


def assert_all_agree(fleet, source, credentials):
    """A small customer runs out, and two large ones are served from leases."""
    small, large, larger = new_org(), new_org(), new_org()
    plans = {small: (12, 10), large: (5000, 150), larger: (100_000_000, 300)}
    used = {small: 12, large: 450, larger: 900}
    for org, (quota, each) in plans.items():
        replies = spread(fleet, [each] * 3, f"/{org}", credentials(org, quota))
        assert Counter(statuses(replies)) == Counter({200: used[org], 402: 3 * each - used[org]})
        assert {reply.headers["x-should-retry"] for reply in replies if reply.status == 402} <= {"false"}

    def figures(envoy):
        tops = {entry["key"]: entry["used"] for entry in operate(envoy, "top")["keys"]}
        for org, (quota, _) in plans.items():
            key = operate(envoy, "key", {f"{source}org": org})
            own = envoy.request("/usage", credentials(org, quota)).json()["limits"]["monthly"]
            assert own["reset"] == a_month_after(CYCLE_START)
            assert abs(key["reset"] - own["reset"]) <= 1
            yield [key["used"], own["used"], quota - own["remaining"], tops.get(org)]

    expected = [[count] * 4 for count in used.values()]
    for envoy in fleet:
        wait_until(lambda e=envoy: list(figures(e)) == expected, lambda e=envoy: str(list(figures(e))))

    def billed():
        sums = Counter()
        for entry in (entry for envoy in fleet for entry in envoy.access_log()):
            if entry["limit"] == "monthly" and entry["key"] in used:
                sums[entry["key"]] += float(entry["cost"])
        return sums

    wait_until(lambda: billed() == used, lambda: f"{billed()} to be {used}")
    assert sum(envoy.count("bad_number", "monthly", "paid-plans") for envoy in fleet) == 0


def test_three_proxies_and_the_access_log_agree_on_quotas_from_a_tokens_claims(fleet):
    assert_all_agree(fleet, "jwt:", token)


def test_a_plan_changes_with_the_token_and_a_reset_by_name_frees_a_customer(fleet):
    org = new_org()
    assert fleet[0].repeat(3, "/", token(org, 2)) == [200, 200, 402]
    assert fleet[1].repeat(3, "/", token(org, "4")) == [200, 200, 402]
    assert fleet[2].request("/", token(org, 0)).status == 402
    refusal = fleet[2].request("/", token(org, 1))
    assert abs(time.time() + refusal.retry_after - a_month_after(CYCLE_START)) < 30
    assert operate(fleet[0], "reset", {"jwt:org": org}, "POST") == {"reset": True, "found": True}
    assert operate(fleet[1], "reset", {"jwt:org": new_org()}, "POST") == {"reset": True, "found": False}
    wait_until(lambda: fleet[2].request("/", token(org, 1)).status == 200, "the reset to spread")


def test_a_change_of_max_keys_refills_nothing(fleet):
    headers, resized = token(new_org(), 3), policy()
    assert fleet[0].repeat(2, "/", headers) == [200, 200]
    resized["limits"]["monthly"]["max_keys"] = 5000
    fleet[1].update(resized)
    assert [envoy.request("/", headers).status for envoy in [fleet[1], *fleet]] == [200, 402, 402, 402]


def test_three_proxies_and_the_access_log_agree_on_quotas_from_ext_authzs_metadata(envoys):
    source = r"property:metadata.filter_metadata.envoy\.filters\.http\.ext_authz."
    fleet = serve(envoys, policy(SHIPPED.replace("jwt:", source.replace("\\", "\\\\"))), ext_authz())
    assert_all_agree(fleet, source, lambda org, quota: {"authorization": f"{org}/{quota}"})


def test_long_usage_a_full_top_list_and_full_batches_all_arrive_whole(envoys, store):
    usage = {"limit": 10**6, "window": "1h"}
    limit = {"key": ["header:x-key"], "show_key": True, "top": True, "usage": usage}
    buckets = {
        f"b{n}": {"key": ["header:x-key"], "bucket": {"capacity": 1, "every": "1h"}} for n in range(16)
    }
    rules = [{"name": "b", "match": [{"path": "/b"}], "limits": [*buckets]}, {"name": "u", "limits": ["u"]}]
    long = policy() | {"namespace": "long", "limits": {"u": limit} | buckets, "rules": rules}
    first, second = serve(envoys[:2], long)
    requests = [Request("/", {"x-key": f"{number:03}" + "k" * 200}) for number in range(300)]
    assert statuses(first.parallel(requests, 16)) == {200: 300}
    feed = "tidegate:1:long:usage-feed"
    wait_until(lambda: store.client.zcard(feed) == 300, "every key to be reported")
    # An hour's traffic would leave as much: one request in each of 29 earlier cells.
    cells = b"".join(struct.pack("<2d", age, 100_000) for age in range(29, 0, -1))
    for name in store.client.zrange(feed, 0, -1):
        value = store.client.get(name)
        store.client.set(name, value[:8] + cells + value[8:], keepttl=True)
    assert statuses(first.parallel(requests, 64)) == {200: 300}

    def heaviest():
        return [entry["used"] for entry in operate(second, "top", limit="u")["keys"]]

    wait_until(lambda: heaviest() == [31] * 100, heaviest)
    # A proxy that starts now reads the whole feed, and the whole list.
    (late,) = serve(envoys[2:], long)
    wait_until(lambda: len(operate(late, "top", limit="u")["keys"]) == 100, "the list")
    wait_until(lambda: late.request("/", requests[-1].headers).remaining < 10**6 - 31, "the feed")
    with store.paused():
        calls = [first.start("/b", {"x-key": str(number)}) for number in range(300)]
    assert statuses([call.reply() for call in calls]) == {200: 300}
    assert [envoy.count("fleet_failures", namespace="long") for envoy in envoys] == [0] * 3

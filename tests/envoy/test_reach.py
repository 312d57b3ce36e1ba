"""String matchers, partial segments, `credential`, merged sources, templates, bans and `enforce_percent`."""

import pytest

from harness import DIRECT, Request, bucket, by_path, sleep_until, statuses
from harness.status import OPERATOR, STATUS

KEY = ["header:x-key"]
RESPONSE = {
    "status": 402,
    "content_type": "application/json",
    "template": '{"plan": "${label}", "wait": ${retry_after}, "reset": ${reset}}',
    "headers": {"X-Quota": "${remaining} of ${limit}", "link": "</plans>; rel=help"},
}
LIMITS = {
    "token": bucket(3, key=["credential"]),
    "merged": bucket(2, key=["header:apikey | query:apikey"], merge_sources=True),
    "sold": bucket(1, label="Free plan", response=RESPONSE),
    "long": bucket(1, key=KEY, ban={"after": 20, "within": "1h", "for": "10h"}),
    "short": {
        "key": KEY,
        "bucket": {"capacity": 1, "every": "2s"},
        "ban": {"after": 1, "within": "1h", "for": "3s"},
    },
}
POLICY = by_path(LIMITS, status=STATUS)
LIMITS["model"] = bucket(1, key=["path:model"])
BOTS = {"header:user-agent": {"contains": "crawlbot", "ignore_case": True}, "path": {"not": "/robots.txt"}}
POLICY["rules"][:0] = [
    {"match": [BOTS, {"path": {"prefix": "/admin/"}, "ip": {"not": "10.0.0.0/8"}}], "deny": True},
    {"match": [{"path": "/models/{model}:generate", "path:model": {"suffix": "-pro"}}], "limits": ["model"]},
]


@pytest.fixture(scope="module")
def envoy(start_shared_envoy):
    return start_shared_envoy(POLICY)


def test_string_matchers_pick_out_agents_and_paths(envoy):
    bot = {"user-agent": "Mozilla/5.0 (compatible; CrawlBot/2.1)"}
    assert [envoy.request(path, bot).status for path in ["/", "/robots.txt"]] == [403, 200]
    paths = ["/admin/", "/%41dmin/users", "/admins"]
    assert [envoy.request(path).status for path in paths] == [403, 403, 200]


def test_part_of_a_segment_is_a_key(envoy):
    paths = [
        "a-pro:generate",
        "A-pro%3Agenerate",
        "b-pro:generate",
        "a-pro:count",
        "a:generate",
        "a:generate",
    ]
    assert [envoy.request(f"/models/{path}").status for path in paths] == [200, 429, 200, 200, 200, 200]


def test_a_token_is_one_key_under_any_scheme(envoy):
    lines = ["Bearer k", "bearer  k", "token k", "BEARER k", "Bearer other"]
    assert [envoy.request("/token", {"authorization": it}).status for it in lines] == [200] * 3 + [429, 200]


def test_a_key_is_one_in_a_header_or_the_query(envoy):
    assert envoy.request("/merged", {"apikey": "k"}).remaining == 1
    assert envoy.repeat(2, "/merged?apikey=k") == [200, 429]


def test_a_limit_answers_with_its_own_template_and_headers(envoy):
    assert envoy.request("/sold").headers["x-quota"] is None
    refusal = envoy.request("/sold")
    reset = int(refusal.headers["x-ratelimit-reset"])
    assert refusal.json() == {"plan": "Free plan", "wait": refusal.retry_after, "reset": reset}
    found = [refusal.headers.get_all(name) for name in ["content-type", "x-quota", "link"]]
    assert (refusal.status, found) == (402, [["application/json"], ["0 of 1"], ["</plans>; rel=help"]])


def test_workers_count_refusals_together_and_a_reset_lifts_the_ban(envoy):
    key = {"x-key": "k"}
    replies = envoy.parallel([Request("/long", key)] * 60, 12)
    assert statuses(replies) == {200: 1, 429: 59}
    assert sum(reply.status == 429 and reply.retry_after <= 3600 for reply in replies) >= 19
    assert 35_000 < envoy.request("/long", key).retry_after <= 36_000
    assert envoy.count("banned", "long") == 1
    assert envoy.request("/.tidegate/reset?limit=long&header:x-key=k", OPERATOR, "POST").json()["found"]
    assert envoy.request("/long", key).status == 200


def test_a_banned_client_that_waits_as_told_is_admitted(envoy):
    while (refusal := envoy.request("/short", {"x-key": "k"})).status == 200:
        pass
    assert refusal.retry_after == 3
    sleep_until(refusal.received_at + 3)
    assert envoy.request("/short", {"x-key": "k"}).status == 200


def test_raising_the_enforced_share_only_adds_keys(start_envoy):
    def enforced():
        replies = envoy.parallel([Request("/", {"x-key": key}) for key in range(300)], 8)
        return {key for key, reply in enumerate(replies) if reply.status == 429}

    policy = {"limits": {"a": bucket(1, key=KEY)}}
    envoy = start_envoy(policy | {"enforce_percent": 20}, routes=[DIRECT])
    assert enforced() == set()
    few = enforced()
    assert envoy.count("shadow_refused", "a") == 300 - len(few)
    envoy.update(policy | {"enforce_percent": 70})
    many = enforced()
    assert few < many
    assert 20 < len(few) < 105
    assert 160 < len(many) < 260

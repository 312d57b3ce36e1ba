"""What clients are told: each dialect's headers and refusal, custom responses, gRPC and CORS."""

import json
import time
from datetime import datetime

import grpc
import pytest

from harness import bucket, by_path, typed
from harness.http2 import Http2
from harness.rpc import grpc_client, grpc_upstream

LIMIT_HEADERS = ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "x-ratelimit-resource"]


def limit_headers(reply):
    return {name for name in reply.headers if "ratelimit" in name or name == "retry-after"}


@pytest.fixture(scope="module")
def envoy(start_shared_envoy):
    limits = {
        "once": bucket(3),
        "default": {"label": "Search API", "bucket": {"capacity": 2, "refill": 1, "every": "10m"}},
        "short": {"bucket": {"capacity": 1, "every": "200ms"}},
        "long": {"bucket": {"capacity": 1, "every": "1999ms"}},
        "quiet": bucket(1, headers=False),
        "upstream": bucket(50),
        "head": bucket(1),
        "http2": bucket(1),
    }
    return start_shared_envoy(by_path(limits))


def test_a_200_an_upstream_error_envoys_own_503_and_our_429_all_carry_the_headers_once(envoy):
    replies = [envoy.request("/once", {"x-reply-status": status}) for status in [200, 500, "reset", 200]]
    assert [(reply.status, reply.remaining) for reply in replies] == [(200, 2), (500, 1), (503, 0), (429, 0)]
    for reply in replies:
        assert [len(reply.headers.get_all(name)) for name in LIMIT_HEADERS] == [1] * 4
    assert [len(reply.headers.get_all("retry-after", [])) for reply in replies] == [0, 0, 0, 1]


def test_the_default_dialect_gives_the_time_of_full_recovery_and_problem_json(envoy):
    began = time.time()
    first, _, refusal = (envoy.request("/default") for _ in range(3))
    assert limit_headers(first) == set(LIMIT_HEADERS)
    assert (first.headers["x-ratelimit-limit"], first.headers["x-ratelimit-resource"]) == ("2", "Search API")
    assert began + 600 <= int(first.headers["x-ratelimit-reset"]) <= time.time() + 601
    assert began + 1200 <= int(refusal.headers["x-ratelimit-reset"]) <= time.time() + 1201
    assert 590 <= refusal.retry_after <= 600
    assert refusal.headers["content-type"] == "application/problem+json"
    problem = refusal.json()
    assert (problem["status"], problem["title"]) == (429, "Too Many Requests")
    assert "Search API" in problem["message"]


@pytest.mark.parametrize(("path", "wait", "retry_after"), [("/short", 0.2, 1), ("/long", 1.999, 2)])
def test_retry_after_is_rounded_up_to_whole_seconds(envoy, path, wait, retry_after):
    while True:
        first, second = envoy.request(path), envoy.request(path)
        # Try again if the machine stalled for so long that less than `retry_after - 1` was left.
        if second.received_at - first.sent_at < wait - (retry_after - 1):
            break
        time.sleep(wait)
    assert (first.status, second.status, second.headers["retry-after"]) == (200, 429, str(retry_after))


def test_a_limit_without_headers_sends_only_retry_after(envoy):
    assert [limit_headers(envoy.request("/quiet")) for _ in range(2)] == [set(), {"retry-after"}]


def test_a_request_that_no_limit_applies_to_gets_no_headers(envoy):
    assert limit_headers(envoy.request("/unlimited")) == set()


def test_of_our_headers_and_the_upstreams_the_set_with_less_remaining_wins_whole(envoy):
    def seen(remaining):
        theirs = {"limit": 5000, "remaining": remaining, "reset": 1900000000}
        asked = {f"x-reply-header-x-ratelimit-{name}": value for name, value in theirs.items()}
        reply = envoy.request("/upstream", asked)
        return [reply.headers.get_all(name) for name in LIMIT_HEADERS]

    assert seen(3) == [["5000"], ["3"], ["1900000000"], None]
    limit, remaining, reset, resource = seen(4000)
    assert (limit, remaining, resource) == (["50"], ["48"], ["upstream"])
    assert len(reset) == 1
    assert reset != ["1900000000"]


def test_a_refused_head_request_has_no_body(envoy):
    envoy.request("/head")
    answer = envoy.raw(b"HEAD /head HTTP/1.1\r\nhost: a\r\n\r\n")
    assert answer.startswith(b"HTTP/1.1 429")
    assert answer.endswith(b"\r\n\r\n")


def test_http2_clients_get_the_same_refusal(envoy):
    with Http2(envoy) as client:
        first, refusal = (
            client.request("/http2"),
            client.request("/http2", method="POST", body=b"x" * 500_000),
        )
    assert (first.status, refusal.status, refusal.json()["status"]) == (200, 429, 429)
    assert limit_headers(refusal) == {*LIMIT_HEADERS, "retry-after"}


def test_headers_describe_the_fewest_requests_left_and_retry_after_the_longest_wait(start_envoy):
    limits = {
        "minutes": {"bucket": {"capacity": 2, "every": "10m", "stepped": True}},
        "costly": bucket(100, cost=40),
        "roomy": bucket(10),
    }
    envoy = start_envoy(
        {
            "limits": limits,
            "rules": [{"match": [{"path": "/few"}], "limits": ["roomy", "costly"]}, {"limits": list(limits)}],
        }
    )
    assert envoy.repeat(3) == [200, 200, 429]
    assert 3500 < envoy.request().retry_after <= 3600
    # 20 tokens at 40 a request are fewer requests than 8 at 1.
    assert envoy.request("/few").headers["x-ratelimit-resource"] == "costly"


def test_another_filters_429_carries_our_headers_once(start_envoy):
    abort = {"http_status": 429, "percentage": {"numerator": 100}}
    fault = {
        "name": "fault",
        "typed_config": typed("envoy.extensions.filters.http.fault.v3.HTTPFault", abort=abort),
    }
    envoy = start_envoy({"limits": {"a": bucket(5)}}, after=[fault])
    reply = envoy.request()
    assert (reply.body, reply.headers.get_all("x-ratelimit-remaining")) == (b"fault filter abort", ["4"])


def test_the_envoy_dialect_answers_as_local_ratelimit_does(start_envoy):
    native = typed(
        "envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit",
        stat_prefix="native",
        token_bucket={"max_tokens": 2, "tokens_per_fill": 2, "fill_interval": "3600s"},
        filter_enabled={"default_value": {"numerator": 100}},
        filter_enforced={"default_value": {"numerator": 100}},
        enable_x_ratelimit_headers="DRAFT_VERSION_03",
    )
    theirs = start_envoy(None, before=[{"name": "native", "typed_config": native}])
    ours = start_envoy({"dialects": ["envoy"], "limits": {"a": {"bucket": {"capacity": 2, "every": "1h"}}}})
    for _ in range(3):
        expected, seen = theirs.request(), ours.request()
        assert (seen.status, seen.body, seen.remaining) == (
            expected.status,
            expected.body,
            expected.remaining,
        )
        assert seen.headers["x-ratelimit-limit"] == expected.headers["x-ratelimit-limit"]
        added = {"retry-after", "x-envoy-ratelimited"}
        assert limit_headers(seen) - added == limit_headers(expected) - added
        assert 0 <= int(seen.headers["x-ratelimit-reset"]) <= 3600
    assert (seen.status, seen.body) == (429, b"local_rate_limited")


def test_the_ietf_dialect_lists_each_limit_and_names_those_violated(start_envoy):
    limits = {"hourly": bucket(1), "daily": {"bucket": {"capacity": 100, "every": "1d", "stepped": True}}}
    envoy = start_envoy({"dialects": ["ietf"], "limits": limits, "rules": [{"limits": list(limits)}]})
    first, refusal = envoy.request(), envoy.request()
    assert first.headers.get_all("ratelimit-policy") == ['"hourly";q=1;w=3600, "daily";q=100;w=86400']
    assert first.headers.get_all("ratelimit") == ['"hourly";r=0;t=3600, "daily";r=99;t=86400']
    assert limit_headers(refusal) == {"ratelimit", "ratelimit-policy", "retry-after"}
    assert '"daily";r=99;' in refusal.headers["ratelimit"]
    assert refusal.headers["content-type"] == "application/problem+json"
    assert refusal.json()["type"] == "https://iana.org/assignments/http-problem-types#quota-exceeded"
    assert refusal.json()["violated-policies"] == ["hourly"]


def test_the_azure_compute_dialect_reports_the_charge_and_each_limit_that_refuses(start_envoy):
    limits = {
        name: bucket(size, label=f"Microsoft.Compute/{name}") for name, size in [("Z", 3), ("A", 9), ("M", 2)]
    }
    rules = [{"limits": [{"name": name, "weight": 2} for name in limits]}]
    envoy = start_envoy({"dialects": ["azure-compute"], "limits": limits, "rules": rules})
    first, refusal = envoy.request(), envoy.request()
    left = "Microsoft.Compute/Z;1,Microsoft.Compute/A;7,Microsoft.Compute/M;0"
    for reply in first, refusal:
        assert reply.headers.get_all("x-ms-ratelimit-remaining-resource") == [left]
    assert first.headers["x-ms-request-charge"] == "2"
    assert refusal.headers.get_content_type() == "application/json"
    error = refusal.json()["error"]
    assert error["code"] == "OperationNotAllowed"
    assert [(d["code"], d["target"]) for d in error["details"]] == [("TooManyRequests", n) for n in "ZM"]
    inner = json.loads(error["details"][0]["message"])
    assert (inner["operationGroup"], inner["allowedRequestCount"]) == ("Z", 3)
    start, end = (datetime.fromisoformat(inner[name][:19]) for name in ["startTime", "endTime"])
    assert start < end


def test_dialects_combine_and_the_first_picks_the_body(start_envoy):
    envoy = start_envoy({"dialects": ["azure-compute", "ietf", "x-ratelimit"], "limits": {"a": bucket(1)}})
    envoy.request()
    refusal = envoy.request()
    assert {"x-ms-ratelimit-remaining-resource", "ratelimit", *LIMIT_HEADERS} < limit_headers(refusal)
    assert refusal.json()["error"]["code"] == "OperationNotAllowed"


def test_no_dialect_sends_only_retry_after(start_envoy):
    envoy = start_envoy({"dialects": [], "limits": {"a": bucket(1)}})
    assert [limit_headers(envoy.request()) for _ in range(2)] == [set(), {"retry-after"}]


def test_a_custom_response_replaces_the_refusal_and_a_rules_own_comes_first(start_envoy):
    page = {"status": 420, "content_type": "text/html; charset=utf-8", "body": "<p>Trop de requêtes</p>"}
    rules = [
        {"match": [{"path": "/page"}], "limits": ["a"], "response": page},
        {"match": [{"path": "/admin"}], "deny": True},
        {"limits": ["a"]},
    ]
    response = {"status": 503, "content_type": "application/json", "body": '{"busy": true}'}
    envoy = start_envoy({"limits": {"a": bucket(1)}, "rules": rules, "response": response})
    assert envoy.request().status == 200
    for path, expected in [("/", response), ("/page", page)]:
        reply = envoy.request(path)
        assert (reply.status, reply.body.decode()) == (expected["status"], expected["body"])
        assert reply.headers.get_all("content-type") == [expected["content_type"]]
        assert reply.retry_after > 0
    assert envoy.request("/admin").status == 403


def test_a_grpc_client_gets_resource_exhausted(start_envoy):
    rules = [{"match": [{"header:x-banned": "*"}], "deny": True}, {"limits": ["a"]}]
    with grpc_upstream() as options:
        envoy = start_envoy({"limits": {"a": bucket(1)}, "rules": rules}, **options)
        with grpc_client(envoy) as say:
            answer, call = say.with_call(b"hello")
            with pytest.raises(grpc.RpcError) as refused:
                say(b"hello")
            with pytest.raises(grpc.RpcError) as denied:
                say(b"hello", metadata=[("x-banned", "1")])
    assert (answer, dict(call.initial_metadata())["x-ratelimit-remaining"]) == (b"hello", "0")
    assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert int(dict(refused.value.trailing_metadata())["retry-after"]) > 3500
    assert denied.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_preflights_cost_nothing_and_a_browser_can_read_the_refusal(start_envoy):
    envoy = start_envoy({"limits": {"a": bucket(3, key=["ip"])}})
    origin = {"origin": "https://app.example.com"}
    for _ in range(3):
        assert envoy.request("/", origin | {"access-control-request-method": "GET"}, "OPTIONS").status == 200
        assert envoy.request("/", origin).status == 200
    refusal = envoy.request("/", origin)
    assert (refusal.status, refusal.headers["access-control-allow-origin"]) == (429, origin["origin"])
    assert "retry-after" in refusal.headers["access-control-expose-headers"]
    assert envoy.request(method="OPTIONS").status == 429

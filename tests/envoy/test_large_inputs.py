"""Long requests against long policies, all inside the stated limits. The harness fails a test that traps."""

from harness import bucket

REPEATS = "k=v&" * 14_500


def test_a_parameter_repeated_thousands_of_times_is_answered_under_thousands_of_rules(start_envoy):
    rules = [{"match": [{"query:k": "v", f"header:h{at}": "*"}], "deny": True} for at in range(5_000)]
    envoy = start_envoy({"limits": {"a": bucket(2, key=["query:k"])}, "rules": [*rules, {"limits": ["a"]}]})
    assert envoy.request(f"/?{REPEATS}", {"h4999": "1"}).status == 403
    assert envoy.repeat(3, f"/?{REPEATS}") == [200, 200, 429]


def test_the_last_of_a_thousand_overrides_applies_to_a_long_query(start_envoy):
    overrides = [
        {"match": [{"query:k": "v", "path:t": f"t{at}"}], "bucket": {"capacity": 3}} for at in range(1_000)
    ]
    limit = bucket(1, key=["path:t"], overrides=overrides)
    envoy = start_envoy({"limits": {"a": limit}, "rules": [{"match": [{"path": "/{t}"}], "limits": ["a"]}]})
    assert envoy.repeat(4, f"/t999?{REPEATS}") == [200, 200, 200, 429]
    assert envoy.repeat(2, f"/other?{REPEATS}") == [200, 429]


def test_hundreds_of_limits_find_one_key_in_a_long_query(start_envoy):
    limits = {f"l{at}": bucket(5, key=["query:k | ip"], headers=at == 199) for at in range(200)}
    envoy = start_envoy({"limits": limits, "usage_path": "/usage"})
    assert envoy.request("/?k=v").status == 200
    assert envoy.request(f"/?{REPEATS}").remaining == 3
    assert envoy.standing("l199", path=f"/usage?{REPEATS}")["remaining"] == 3


def test_limits_that_share_a_large_value_keep_their_keys_apart(start_envoy):
    keys = [["header:big"], ["header:big", "header:user"], ["header:user", "header:big"]]
    limits = {f"l{at}": bucket(9, key=keys[at % 3]) for at in range(300)}
    envoy = start_envoy({"limits": limits, "usage_path": "/usage"})
    big = "x" * 50_000
    for value, user in [(big, "a"), (big, "a"), (big, "b"), (big[:-1] + "y", "a")]:
        assert envoy.request("/", {"big": value, "user": user}).status == 200
    left = [
        envoy.standing(f"l{at}", {"big": big, "user": "a"})["remaining"] for at in (0, 1, 2, 297, 298, 299)
    ]
    assert left == [6, 7, 7, 6, 7, 7]


def test_a_policy_with_tens_of_thousands_of_paths_and_header_names_loads(start_envoy):
    paths = [f"/resource-{at:05}-by-number" for at in range(40_000)]
    rules = [{"match": [{"path": paths[at::10]}], "deny": True} for at in range(10)]
    for first in range(0, 50_000, 10_000):
        rules.append({"match": [{f"header:h{first + at}": "1"} for at in range(10_000)], "deny": True})
    envoy = start_envoy({"rules": rules}, as_json=True)
    asked = [(paths[0], {}), (paths[-1], {}), ("/", {"h49999": "1"}), ("/", {"h49999": "2", "h50000": "1"})]
    assert [envoy.request(path, headers).status for path, headers in asked] == [403, 403, 403, 200]

"""Long requests against long policies, all inside the stated limits. The harness fails a test that traps."""

from harness import bucket

REPEATS = "k=v&" * 14_500


def test_a_parameter_repeated_thousands_of_times_is_answered_under_thousands_of_rules(start_envoy):
    rules = [{"match": [{"query:k": "v", f"header:h{at}": "*"}], "deny": True} for at in range(5_000)]
    envoy = start_envoy({"limits": {"a": bucket(2, key=["query:k"])}, "rules": [*rules, {"limits": ["a"]}]})
    assert envoy.request(f"/?{REPEATS}", {"h4999": "1"}).status == 403
    assert envoy.repeat(3, f"/?{REPEATS}") == [200, 200, 429]

"""Loading a policy in each form, refusing a wrong one, and what survives an update."""

import json
import shutil

import pytest

from harness import DIRECT, MODULE, POLICIES, Rejected, bucket, tidegate, wait_until

# From YAML, Envoy hands over 0.5 and 5000000000 as strings, and 12 as a double.
AS_YAML = """
limits:
  half: {cost: 0.5, bucket: {capacity: 2, every: 1h, stepped: true}}
  huge: {bucket: {capacity: 5000000000, every: 1d, stepped: true}}
rules:
  - {match: [{"header:x-version": [12, 1.5, true]}], limits: [huge]}
  - {limits: [half]}
"""
AS_JSON = """
{
  "limits": {
    "half": {"cost": 0.5, "bucket": {"capacity": 2, "every": "1h", "stepped": true}},
    "huge": {"bucket": {"capacity": 5000000000, "every": "1d", "stepped": true}}
  },
  "rules": [{"match": [{"header:x-version": [12, 1.5, true]}], "limits": ["huge"]}, {"limits": ["half"]}]
}
"""
MISSPELT = {"limits": {"a": {"bucket": {"capcity": 5, "every": "1m"}}}}
MISSPELT_MESSAGE = (
    'tidegate: policy refused: limits.a.bucket.capcity: unknown field; did you mean "capacity"?'
)


@pytest.mark.parametrize(
    ("policy", "as_json"),
    [(AS_YAML, False), (AS_JSON, True), ("\ufeff" + AS_JSON.replace("\n", "\r\n"), True)],
    ids=["struct", "json", "json-from-notepad"],
)
def test_a_policy_means_the_same_in_yaml_and_json(start_envoy, policy, as_json):
    envoy = start_envoy(policy, as_json=as_json)
    assert envoy.repeat(5) == [200] * 4 + [429]
    left = [envoy.request("/", {"x-version": version}).remaining for version in ["12", "1.5", "true"]]
    assert left == [4_999_999_999, 4_999_999_998, 4_999_999_997]


def test_a_struct_whose_bytes_begin_like_json_is_read_as_a_struct(start_envoy):
    """A Struct starts with a newline and then its first field's length, and a length of 123 is a brace."""
    envoy = start_envoy(None)
    for length in range(25, 45):
        label = "x" * length
        envoy.update({"limits": {"a": {"label": label, "bucket": {"capacity": 100, "every": "1h"}}}})
        assert envoy.request().headers["x-ratelimit-resource"] == label


@pytest.mark.parametrize("file", sorted(POLICIES.glob("*.yaml")), ids=lambda file: file.stem)
def test_each_shipped_policy_also_loads_as_json(start_envoy, file):
    variables = {"key_values": {"TIDEGATE_SECRET": "0123456789abcdef"}}
    envoy = start_envoy(file, as_json=True, vm={"environment_variables": variables})
    assert envoy.request().status == 200


def test_a_wrong_policy_stops_start_up(start_envoy):
    with pytest.raises(Rejected) as rejected:
        start_envoy(MISSPELT, static=True)
    lines = [line for line in str(rejected.value).splitlines() if "policy refused" in line]
    assert len(lines) == 1
    assert "[error]" in lines[0]
    assert lines[0].endswith(MISSPELT_MESSAGE)


@pytest.fixture(scope="module")
def drained(start_shared_envoy):
    envoy = start_shared_envoy({"limits": {"a": bucket(1, key=["ip"])}})
    assert envoy.request().status == 200
    return envoy


def with_rule(**rule):
    return {"limits": {"per-user": bucket(5)}, "rules": [rule]}


WRONG = {
    "misspelt field": (MISSPELT, [MISSPELT_MESSAGE]),
    "no such limit": (with_rule(limits=["per-usr"]), ["rules[0].limits", '"per-user"']),
    "weight over capacity": (with_rule(limits=[{"name": "per-user", "weight": 6}]), ["rules[0].limits"]),
    "bad network": (with_rule(match=[{"ip": "10.0.0.0/33"}], deny=True), ["rules[0].match", "10.0.0.0/33"]),
    "key not captured": (
        {
            "limits": {"a": bucket(5, key=["path:vm"])},
            "rules": [{"match": [{"path": "/{id}"}], "limits": ["a"]}],
        },
        ["rules[0]", "vm"],
    ),
    "unknown source": ({"limits": {"a": bucket(5, key=["heder:x"])}}, ["limits.a.key", '"header']),
    "negative amount": ({"limits": {"a": bucket(-1)}}, ["limits.a.bucket.capacity"]),
    "amount too large": ({"limits": {"a": bucket(10**11)}}, ["limits.a.bucket.capacity"]),
    "bad duration": (
        {"limits": {"a": {"bucket": {"capacity": 1, "every": "soon"}}}},
        ["limits.a.bucket.every"],
    ),
    "no kind": ({"limits": {"a": {"key": ["ip"]}}}, ["limits.a", "bucket"]),
    "two kinds": ({"limits": {"a": bucket(1, concurrency={"max": 1})}}, ["limits.a", "concurrency"]),
    "clashing dialects": ({"dialects": ["x-ratelimit", "envoy"], "limits": {"a": bucket(1)}}, ["dialects"]),
    "line break in a label": ({"limits": {"a": bucket(1, label="a\r\nset-cookie: b")}}, ["limits.a.label"]),
    "empty": ({}, []),
}


@pytest.mark.parametrize("as_json", [False, True], ids=["struct", "json"])
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_update_names_its_field_while_the_old_policy_keeps_serving(drained, fault, as_json):
    policy, expected = WRONG[fault]
    with pytest.raises(Rejected) as rejected:
        drained.update(policy, as_json=as_json)
    [line] = [line for line in str(rejected.value).splitlines() if "tidegate: policy refused: " in line]
    assert [part for part in expected if part not in line] == [], line
    assert drained.repeat(8) == [429] * 8


def test_json_that_is_cut_short_is_refused(drained):
    with pytest.raises(Rejected, match=r"policy refused: .*line 1"):
        drained.update(json.dumps(MISSPELT)[:-5], as_json=True)


def test_raising_a_limit_keeps_what_was_spent(start_envoy):
    def hourly(capacity):
        return {"limits": {"a": {"key": ["ip"], "bucket": {"capacity": capacity, "every": "1h"}}}}

    envoy = start_envoy(hourly(10))
    assert envoy.repeat(50).count(200) == 10
    envoy.update(hourly(20))
    assert envoy.repeat(50).count(200) == 10


def test_a_drained_key_stays_drained_when_rules_are_reordered_and_added(start_envoy):
    def policy(*names):
        limits = {name: bucket(2, key=["ip"]) for name in names}
        return {"limits": limits, "rules": [{"match": [{"path": f"/{n}"}], "limits": [n]} for n in names]}

    envoy = start_envoy(policy("b", "c"))
    assert envoy.repeat(3, "/b") == [200, 200, 429]
    envoy.update(policy("a", "c", "b"), as_json=True)
    assert envoy.repeat(8, "/b") == [429] * 8
    assert [envoy.request(path).remaining for path in ["/a", "/c"]] == [1, 1]


@pytest.mark.own_runtime
def test_state_survives_a_new_build_of_the_module(start_envoy, tmp_path):
    policy = {"limits": {"a": bucket(2, key=["ip"])}}
    envoy = start_envoy(policy)
    assert envoy.repeat(2) == [200, 200]
    rebuilt = shutil.copy(MODULE, tmp_path)
    with open(rebuilt, "ab") as module:
        module.write(b"\0\x04\x03new")  # An empty custom section named "new".
    created = envoy.stat("wasm.envoy.wasm.runtime.v8.created")
    envoy.update(policy, vm={"code": {"local": {"filename": rebuilt}}})
    wait_until(lambda: envoy.stat("wasm.envoy.wasm.runtime.v8.created") > created + 4, "new VMs")
    assert envoy.repeat(8) == [429] * 8


@pytest.mark.parametrize("change", [{"key": ["header:x-b"]}, {"max_keys": 50}], ids=["key", "max_keys"])
def test_changing_what_a_table_holds_starts_an_empty_one(start_envoy, change):
    limit, headers = bucket(1, key=["header:x-a"]), {"x-a": "same", "x-b": "same"}
    envoy = start_envoy({"limits": {"a": limit}})
    assert envoy.repeat(2, "/", headers) == [200, 429]
    envoy.update({"limits": {"a": limit | change}})
    assert envoy.repeat(2, "/", headers) == [200, 429]


def test_two_policies_in_one_vm_keep_their_own_rules_and_state(start_envoy):
    def policy(namespace, capacity):
        rules = [{"match": [{"path": [f"/{namespace}", "/both"]}], "limits": ["a"]}]
        return {"namespace": namespace, "limits": {"a": bucket(capacity)}, "rules": rules}

    envoy = start_envoy(
        policy("first", 3), after=[tidegate(policy("second", 5), name="second")], routes=[DIRECT]
    )
    assert envoy.request("/both").headers.get_all("x-ratelimit-remaining") == ["2"]
    assert envoy.repeat(10, "/first").count(200) == 2
    assert envoy.repeat(10, "/second").count(200) == 4
    assert [envoy.count("refused", "a", namespace) for namespace in ["first", "second"]] == [8, 6]


def test_one_filter_passing_a_request_does_not_exempt_it_from_the_next(start_envoy):
    second = tidegate({"namespace": "second", "limits": {"a": bucket(1)}}, name="second")
    envoy = start_envoy({"filter_state": "all", "limits": {"a": bucket(9)}}, after=[second])
    assert envoy.repeat(2) == [200, 429]

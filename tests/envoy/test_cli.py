"""The tidegate command agrees with real Envoy: `check`, `explain`, `replay` and the schema."""

import gzip
import json
import os
import pty
import re
import subprocess
from collections import Counter

import jsonschema
import pytest
import yaml

from harness import BEHIND_BALANCER, POLICIES, ROOT, Rejected, Request, bucket, typed, wait_until
from harness.cli import COMMAND, tidegate, validate
from harness.credentials import bearer, jwt_authn

CAPACITY = "limits: {a: {bucket: {capacity: %s, every: 1h}}}"
FIELD = "limits:\n  a:\n    concurrency: {max: 1}\n    %s"
# Each leans on the way that Envoy reads YAML, and says whether the filter takes it.
POLICY_TEXTS = {
    CAPACITY % "0x10": True,
    CAPACITY % "010": True,
    CAPACITY % "09": True,
    CAPACITY % "+7": True,
    CAPACITY % "1e3": True,
    CAPACITY % "2.": True,
    CAPACITY % "'12'": True,
    CAPACITY % "!!str 010": True,
    CAPACITY % "0x100000000": True,
    CAPACITY % "0o10": False,
    CAPACITY % "1_000": False,
    CAPACITY % "1:30": False,
    CAPACITY % "-0x1": False,
    CAPACITY % "'0x10'": False,
    CAPACITY % ".5": False,
    CAPACITY % "~": False,
    FIELD % "max_keys: Null": False,
    CAPACITY % "yes": False,
    CAPACITY % "99999999999999999999": False,
    CAPACITY % "-1, capacity: 3": True,
    CAPACITY % "3, capacity: -2": False,
    FIELD % "headers: off": True,
    FIELD % "headers: Y": True,
    FIELD % "headers: NO": True,
    FIELD % "headers: oFF": False,
    FIELD % "headers: 'true'": False,
    FIELD % "headers: 1": False,
    FIELD % "label:": False,
    FIELD % "label: ''": False,
    FIELD % "label: on": True,
    FIELD % "label: nULL": True,
    FIELD % "label: 1.10": True,
    FIELD % "label: 2026-01-05": True,
    FIELD % "label: |\n      two": False,
    FIELD % "label: >-\n      two\n      words": True,
    FIELD % "key: [header:x-a]": True,
    FIELD % "key: [header: x-a]": False,
    FIELD % "!ignore note: anything": True,
    FIELD % "<<: {label: b}": False,
    "limits: {a: &a {concurrency: {max: 1}}, 010: *a, no: *a}": True,
    "limits: {a: &a {concurrency: {max: 1}}, b: *c}": False,
    "limits: {no: {concurrency: {max: 1}}}\nrules: [{limits: [no]}]": False,
    "rules:\n- match: [{path: /a/{id}}]\n  deny: true": False,
    "rules:\n- match:\n  - path: /a/{id}\n  deny: true": True,
    "limits: {}": False,
}


@pytest.fixture(scope="module")
def shared(start_shared_envoy):
    return start_shared_envoy({"limits": {"a": bucket(1)}}, workers=1)


@pytest.mark.parametrize(("text", "is_valid"), POLICY_TEXTS.items())
def test_check_accepts_what_the_filter_accepts_and_means_the_same_by_it(shared, text, is_valid):
    report = tidegate("check", "-", "--json", input=text, code=0 if is_valid else 1)
    if is_valid:
        shared.update(text)
        explained = tidegate("explain", "-", "GET", "/", "--json", input=text)["headers"]
        headers = shared.request().headers
        for name in ["x-ratelimit-limit", "x-ratelimit-resource"]:
            assert headers[name] == explained.get(name)
        return
    with pytest.raises(Rejected) as rejected:
        shared.update(text)
    [error] = report["errors"]
    if error["code"] == "policy":
        field = error["message"].partition(": ")[0]
        assert f"policy refused: {field}: " in str(rejected.value)


@pytest.mark.parametrize(("capacity", "code"), [("0x10", 0), ("1_000", 1)])
def test_check_and_envoys_validation_agree_on_a_whole_config(tmp_path, capacity, code):
    config = tmp_path / "envoy.yaml"
    config.write_text((ROOT / "envoy/envoy.yaml").read_text().replace("capacity: 5", f"capacity: {capacity}"))
    errors = tidegate("check", config, "--strict", "--json", code=code)["errors"]
    validated = validate(config, cwd=ROOT)
    assert (validated.returncode, len(errors)) == (code, code)
    assert all(error["message"] in validated.stderr for error in errors)


def test_explain_shows_the_headers_and_the_refusal_that_envoy_sends(start_envoy, tmp_path):
    gold = {"match": [{"jwt:roles": "gold"}], "bucket": {"capacity": 2}}
    limits = {"user": bucket(9, key=["jwt:sub"], overrides=[gold]), "tenant": bucket(50, key=["header:x-t"])}
    policy = {"dialects": ["ietf", "azure-compute"], "limits": limits}
    (tmp_path / "policy.json").write_text(json.dumps(policy))
    envoy = start_envoy(policy, before=[jwt_authn()])
    arguments = ["GET", "/a", "-H", "X-T: acme", "--claim", "sub=u", "--claim", 'roles=["a", "gold"]']
    for count, status in [(1, None), (2, None), (3, 429)]:
        reply = envoy.request("/a", {"x-t": "acme"} | bearer({"sub": "u", "roles": ["a", "gold"]}))
        said = tidegate("explain", tmp_path / "policy.json", *arguments, "--repeat", count, "--json")
        assert (reply.status, said["status"]) == (status or 200, status)
        assert [name for name in said["headers"] if name not in reply.headers] == []
        for name in ["ratelimit-policy", "x-ms-ratelimit-remaining-resource", "x-ms-request-charge"]:
            assert reply.headers[name] == said["headers"][name]
    assert reply.json()["violated-policies"] == json.loads(said["body"])["violated-policies"] == ["user"]


RECORDED = {
    "limits": {
        "client": bucket(12, key=["ip"]),
        "item": bucket(5, key=["ip", "path:id"]),
        "logins": bucket(2, key=["ip"], cost={"statuses": [401]}),
    },
    "rules": [
        {"match": [{"ip": "198.51.100.0/24"}], "deny": True},
        {"match": [{"method": "POST", "path": "/login"}], "limits": ["logins"]},
        {"match": [{"path": "/items/{id}"}], "limits": ["item"]},
        {"limits": [{"name": "client", "weight": 2}]},
    ],
}
# Istio's default text format.
ISTIO = (
    '[%START_TIME%] "%REQ(:METHOD)% %REQ(X-ENVOY-ORIGINAL-PATH?:PATH)% %PROTOCOL%" %RESPONSE_CODE% '
    "%RESPONSE_FLAGS% %RESPONSE_CODE_DETAILS% %CONNECTION_TERMINATION_DETAILS% "
    '"%UPSTREAM_TRANSPORT_FAILURE_REASON%" %BYTES_RECEIVED% %BYTES_SENT% %DURATION% '
    '%RESP(X-ENVOY-UPSTREAM-SERVICE-TIME)% "%REQ(X-FORWARDED-FOR)%" "%REQ(USER-AGENT)%" '
    '"%REQ(X-REQUEST-ID)%" "%REQ(:AUTHORITY)%" "%UPSTREAM_HOST%" %UPSTREAM_CLUSTER% %UPSTREAM_LOCAL_ADDRESS% '
    "%DOWNSTREAM_LOCAL_ADDRESS% %DOWNSTREAM_REMOTE_ADDRESS% %REQUESTED_SERVER_NAME% %ROUTE_NAME%\n"
)


def test_replay_of_a_recorded_run_refuses_what_envoy_refused(start_envoy, tmp_path):
    shipped = yaml.safe_load((ROOT / "envoy/envoy.yaml").read_text())["static_resources"]["listeners"][0]
    [shipped] = shipped["filter_chains"][0]["filters"][0]["typed_config"]["access_log"]
    formats = {
        "default": {},
        "istio": {"log_format": {"text_format_source": {"inline_string": ISTIO}}},
        "json": {"log_format": shipped["typed_config"]["log_format"]},
    }
    kind = "envoy.extensions.access_loggers.file.v3.FileAccessLog"
    logs = [{"name": n, "typed_config": typed(kind, path=str(tmp_path / n), **f)} for n, f in formats.items()]
    envoy = start_envoy(RECORDED, manager=BEHIND_BALANCER | {"access_log": logs})

    def sent_by(client, path, **more):
        return Request(
            path, {"x-forwarded-for": client, "user-agent": 'a "b" c'} | more.pop("ask", {}), **more
        )

    clients = [f"203.0.113.{n}" for n in range(20)] + ["2001:db8::1", "2001:db8::2", "198.51.100.7"]
    paths = ["/a", "/Items/1", "/items//1?x", "/items/2"]
    requests = [sent_by(client, paths[n % 4]) for i, client in enumerate(clients) for n in range(2 * i + 1)]
    replies = envoy.parallel(requests, connections=16)
    for count, status in enumerate([200, 401, 200, 401, 200, 401], start=1):
        requests.append(sent_by(clients[0], "/login", method="POST", ask={"x-reply-status": status}))
        replies.append(envoy.settled(requests[-1].path, requests[-1].headers, "POST"))
        # The log has milliseconds, and the order of these matters.
        wait_until(lambda count=count: (tmp_path / "json").read_text().count("/login") == count, "the log")

    answers = Counter(reply.status for reply in replies)
    refused = Counter(
        (reply.headers["x-ratelimit-resource"], re.sub("::.*", "::/64", request.headers["x-forwarded-for"]))
        for request, reply in zip(requests, replies, strict=True)
        if reply.status == 429
    )
    assert {limit for limit, _ in refused} == set(RECORDED["limits"])
    (tmp_path / "policy.json").write_text(json.dumps(RECORDED))
    for name in formats:
        log = tmp_path / name
        wait_until(lambda log=log: len(re.findall("GET|POST", log.read_text())) == len(requests), "the log")
        (tmp_path / "log.gz").write_bytes(gzip.compress(log.read_bytes()))
        hops = 1 if name == "default" else 0
        report = tidegate(
            "replay", "policy.json", "log.gz", "--trusted-hops", hops, "--top", 99, "--json", cwd=tmp_path
        )
        assert (report["requests"], report["refused"], report["denied"]) == (
            len(requests),
            answers[429],
            answers[403],
        )
        replayed = Counter()
        for limit in report["limits"]:
            for key in limit["top_keys"]:
                replayed[limit["name"], key["key"].split(" / ")[0]] += key["refused"]
        assert replayed == refused


def test_replay_shows_progress_on_a_terminal_and_not_otherwise(tmp_path):
    (tmp_path / "log").write_text(
        '192.0.2.1 - - [05/Jan/2026:12:00:00 +0000] "GET / HTTP/1.1" 200 5\n' * 9000
    )
    command = [COMMAND, "replay", POLICIES / "per-client.yaml", tmp_path / "log"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        environment = os.environ | {"TERM": "xterm"}
        subprocess.run(command, stdout=terminal, stderr=terminal, env=environment, check=True)
        assert b" of 580.08 KiB" in screen.read(4096)


@pytest.fixture(scope="module")
def schema():
    schema = json.loads((ROOT / "envoy/policy.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


@pytest.mark.parametrize("file", sorted(POLICIES.glob("*.yaml")), ids=lambda file: file.stem)
def test_the_schema_accepts_each_shipped_policy(schema, file):
    schema.validate(yaml.safe_load(file.read_text()))


@pytest.mark.parametrize(
    "slip", ["kye: [ip]", "key:", "mode:", "mode: shdow", "max_keys: -1", "key: ip", "cost: {estimate: null}"]
)
def test_the_schema_and_check_both_refuse_a_slip(schema, slip):
    text = f"limits:\n  a:\n    bucket: {{capacity: 1, every: 1m}}\n    {slip}"
    assert not schema.is_valid(yaml.safe_load(text))
    tidegate("check", "-", input=text, code=1)

"""Envoy hands a number over as eight bytes with no type, and those of some numbers are also text."""

import struct

import pytest

from harness import bucket, by_path, typed
from harness.credentials import bearer, jwt_authn

NUMBERS = [8.2, 9.6, 50.3]
STORED = "metadata.filter_metadata.scores.value"
ON_ROUTE = "xds.route_metadata.filter_metadata.scores.value"


def twin(number):
    """The text that has the same bytes."""
    return struct.pack("<d", number).decode()


@pytest.fixture(scope="module")
def envoy(start_shared_envoy):
    def store(header, kind):
        target = {"metadata_namespace": "scores", "key": "value", "type": kind}
        return {"header": header, "on_header_present": target}

    def route(name, value):
        metadata = {"filter_metadata": {"scores": {"value": value}}}
        return {"match": {"path": f"/route/{name}"}, "route": {"cluster": "upstream"}, "metadata": metadata}

    def deny(path, source, values):
        return {"match": [{"path": path, source: values}], "deny": True}

    stores = [store("x-number", "NUMBER"), store("x-text", "STRING")]
    to_metadata = typed("envoy.extensions.filters.http.header_to_metadata.v3.Config", request_rules=stores)
    limits = {
        "key": bucket(1, key=[f"property:{STORED}"]),
        "cost": bucket(100, key=["header:x-user"], cost={"property": STORED}),
    }
    policy = by_path(limits, usage_path="/usage")
    policy["rules"][:0] = [
        deny("/numbers", f"property:{STORED}", NUMBERS),
        deny("/texts", f"property:{STORED}", [twin(number) for number in NUMBERS]),
        deny("/claim", "jwt:score", NUMBERS),
        deny("/nested", "jwt:risk.score", NUMBERS),
        deny("/route/{name}", f"property:{ON_ROUTE}", [twin(8.2)]),
    ]
    return start_shared_envoy(
        policy,
        before=[jwt_authn(), {"name": "to-metadata", "typed_config": to_metadata}],
        routes=[route("text", twin(8.2))],
    )


@pytest.mark.parametrize("number", NUMBERS)
def test_a_number_and_the_text_with_its_bytes_each_match_only_themselves(envoy, number):
    sent = [{"x-number": str(number)}, {"x-text": twin(number)}]
    assert [envoy.request("/numbers", headers).status for headers in sent] == [403, 200]
    assert [envoy.request("/texts", headers).status for headers in sent] == [200, 403]


@pytest.mark.parametrize("number", NUMBERS)
def test_a_number_has_the_key_of_its_digits(envoy, number):
    sent = [{"x-number": str(number)}, {"x-text": twin(number)}, {"x-text": str(number)}]
    assert [envoy.request("/key", headers).status for headers in sent] == [200, 200, 429]


@pytest.mark.parametrize("number", NUMBERS)
def test_a_claim_keeps_its_type_alone_in_a_list_and_in_an_object(envoy, number):
    for value, status in [(number, 403), (twin(number), 200)]:
        for score in [value, [twin(9.6), value], [None, 1, value]]:
            assert envoy.request("/claim", bearer({"score": score})).status == status, score
            assert envoy.request("/nested", bearer({"risk": {"score": score}})).status == status, score


def test_text_in_the_metadata_of_a_route_stays_text(envoy):
    assert envoy.request("/route/text").status == 403


@pytest.mark.parametrize(("number", "left"), [(8.2, 91), (9.6, 90), (50.3, 49)])
def test_a_number_is_a_cost(envoy, number, left):
    user = {"x-user": str(number)}
    envoy.settled("/cost", {**user, "x-number": str(number)})
    assert envoy.standing("cost", user)["remaining"] == left

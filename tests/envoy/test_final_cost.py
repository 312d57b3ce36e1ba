"""Costs that are known only when the response ends: the access log, and the `unmeasured` stat."""

import re

import pytest

from harness import bucket, by_path, wait_until


def keyed(cost, **fields):
    return bucket(1000, key=["header:x-user"], cost={"estimate": 10} | cost, **fields)


@pytest.fixture(scope="module")
def envoy(start_shared_envoy):
    terms = [{"header": "x-in"}, {"property": "response.size", "times": 5}]
    limits = {
        "sized": keyed({"property": "response.size"}),
        "summed": keyed({"sum": terms}, show_key=True),
        "misspelt": keyed({"property": "metadata.filter_metadata.nothing.here"}),
        "left": keyed({"header": "x-in", "otherwise": {"per_mib": 1 << 20}}),
    }
    return start_shared_envoy(by_path(limits, usage_path="/usage", filter_state="all"))


def charged(envoy, limit):
    """The access log's cost, what the key has used, and `unmeasured`."""
    entry = envoy.logged(f"/{limit}")
    return entry["cost"], envoy.standing(limit, {"x-user": "ada"})["used"], envoy.count("unmeasured", limit)


def test_the_access_log_has_what_a_property_cost_in_the_end_and_the_keys_id(envoy):
    envoy.settled("/sized", {"x-user": "ada", "x-reply-size": 321})
    assert charged(envoy, "sized") == ("321", 321, 0)
    assert re.fullmatch("[0-9a-f]{16}", envoy.logged("/sized")["key"])


def test_a_sum_adds_a_header_and_a_property_and_a_shown_key_is_logged_as_text(envoy):
    reply = envoy.settled("/summed", {"x-user": "ada", "x-reply-size": 30, "x-reply-header-x-in": 7})
    assert "x-in" not in reply.headers
    assert (charged(envoy, "summed"), envoy.logged("/summed")["key"]) == (("157", 157, 0), "ada")


def test_a_property_that_names_nothing_leaves_the_estimate_and_is_counted(envoy):
    envoy.settled("/misspelt", {"x-user": "ada"})
    assert charged(envoy, "misspelt") == ("10", 10, 1)


def test_a_client_that_leaves_before_the_answer_pays_by_otherwise(envoy):
    call = envoy.start("/left", {"x-user": "ada", "x-reply-hold": 1}, "POST", b"x" * 400)
    wait_until(lambda: any(len(it.body) == 400 for it in envoy.upstream.arrivals), "the upload")
    call.hang_up()
    assert charged(envoy, "left") == ("400", 400, 1)

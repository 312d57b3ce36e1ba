"""The policies of docs/migrating.md do what the configs beside them say. Those for nginx are in external/."""

import pytest
import yaml

from harness.cli import tidegate
from harness.migrating import PAGE, examples

KONG = "Limit each consumer, with more for one of them"
SERVICE = "Turn descriptors into limits"
LOCAL = "`local_ratelimit`"


def explain(heading, *options):
    return tidegate("explain", "-", "GET", "/", "--json", *options, input=examples(heading)[-1])


def assert_allows(count, heading, *options):
    assert explain(heading, "--repeat", count, *options)["outcome"] == "admitted"
    refusal = explain(heading, "--repeat", count + 1, *options)
    assert refusal["status"] == 429
    return refusal


def test_every_policy_on_the_page_has_a_test():
    assert PAGE.count("\nlimits:\n") == len([KONG, SERVICE, LOCAL, "limit_req", "limit_conn"])


@pytest.mark.parametrize(
    ("plugin", "options"), [(0, []), (0, ["--claim", "sub=ann"]), (1, ["--claim", "sub=acme"])]
)
def test_a_consumer_gets_the_numbers_of_its_kong_plugin(plugin, options):
    config = yaml.safe_load(examples(KONG)[0])["plugins"][plugin]["config"]
    assert_allows(config["second"], KONG, *options)
    left = {limit["name"]: limit["remaining"] for limit in explain(KONG, *options)["limits"]}
    assert left == {period: config[period] - 1 for period in ["second", "hour"]}


def test_a_request_gets_the_numbers_of_its_descriptors():
    _, service = yaml.safe_load_all(examples(SERVICE)[0])
    anyone, exempt, blocked, plan = service["descriptors"]
    per_address = anyone["rate_limit"]["requests_per_unit"]
    per_account = plan["descriptors"][0]["rate_limit"]["requests_per_unit"]
    assert_allows(per_address, SERVICE, "-H", "x-plan: paid", "-H", "x-account: a")
    assert_allows(per_address, SERVICE, "-H", "x-plan: free")
    assert_allows(per_account, SERVICE, "-H", "x-plan: free", "-H", "x-account: a")
    assert explain(SERVICE, "--repeat", per_address + 1, "--ip", exempt["value"])["outcome"] == "admitted"
    assert explain(SERVICE, "--ip", blocked["value"])["status"] == 429


def test_a_client_gets_the_bucket_of_its_local_descriptor():
    assert assert_allows(20, LOCAL)["headers"]["x-ratelimit-limit"] == "20"

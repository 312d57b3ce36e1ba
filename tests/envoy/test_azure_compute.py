"""The shipped Azure Compute policy, against the table of operations that it was made from."""

import csv
import re

import pytest
import yaml

from harness import DIRECT, POLICIES, ROOT, Request, statuses

POLICY = POLICIES / "azure-compute.yaml"
with (ROOT / "tests/data/azure-compute-operations.csv").open(newline="") as table:
    OPERATIONS = list(csv.DictReader(table))
VM = "/subscriptions/{}/resourceGroups/{}/providers/Microsoft.Compute/virtualMachines/{}"


@pytest.fixture(scope="module")
def envoy(start_shared_envoy):
    return start_shared_envoy(POLICY, routes=[DIRECT])


def remaining(reply):
    items = reply.headers["x-ms-ratelimit-remaining-resource"].split(",")
    return [(label, int(count)) for label, count in (item.split(";") for item in items)]


def levels(row):
    """The label, capacity and refill of each bucket that an operation draws on."""
    return [
        (
            f"Microsoft.Compute/{row['policy']}{name}",
            int(row[f"{level}_capacity"]),
            int(row[f"{level}_refill_per_min"]),
        )
        for level, name in [("subscription", "SubscriptionMaximum"), ("resource", "Resource")]
        if row[f"{level}_capacity"]
    ]


def call(envoy, row, **values):
    path = re.sub(r"\{(\w+)\}", lambda name: values.get(name[1], "x"), row["path_template"])
    return envoy.request(f"{path}?api-version=2024-07-01", method=row["method"])


def test_the_policy_has_the_tables_limits_and_no_others():
    assert (len(OPERATIONS), len({row["policy"] for row in OPERATIONS})) == (80, 15)
    limits = yaml.safe_load(POLICY.read_text())["limits"].values()
    assert {limit["label"]: limit["bucket"] for limit in limits} == {
        label: {"capacity": capacity, "refill": refill, "every": "1m", "stepped": True}
        for row in OPERATIONS
        for label, capacity, refill in levels(row)
    }


@pytest.mark.parametrize("row", OPERATIONS, ids=lambda row: row["operation"])
def test_each_operation_charges_its_own_buckets(envoy, row):
    reply = call(envoy, row, subscriptionId=row["operation"])
    assert (reply.status, reply.headers["x-ms-request-charge"]) == (200, "1")
    assert remaining(reply) == [(label, capacity - 1) for label, capacity, _ in levels(row)]

    # Each name that identifies the resource gives a new bucket, and no other name does.
    spent = 1
    for name in re.findall(r"\{(\w+)\}", row["path_template"])[1:] if row["resource_capacity"] else []:
        reply = call(envoy, row, subscriptionId=row["operation"], **{name: "other"})
        is_same_resource = name in ["vmExtensionName", "vmssExtensionName", "runCommandName", "location"]
        spent += is_same_resource
        assert remaining(reply)[1][1] == int(row["resource_capacity"]) - (spent if is_same_resource else 1), (
            name
        )


def test_the_operations_of_a_policy_share_the_subscriptions_bucket(envoy):
    spent = {}
    for row in OPERATIONS:
        spent[row["policy"]] = spent.get(row["policy"], 0) + 1
        reply = call(envoy, row, subscriptionId="shared", resourceGroupName=row["operation"])
        assert remaining(reply)[0][1] == int(row["subscription_capacity"]) - spent[row["policy"]]


def test_200_vms_that_each_send_12_updates_get_exactly_1500_through(envoy):
    requests = [Request(VM.format("busy", "g", vm), method="PATCH") for vm in range(200) for _ in range(12)]
    replies = envoy.parallel(requests)
    assert statuses(replies) == {200: 1500, 429: 900}
    details = envoy.request(VM.format("busy", "g", "new"), method="PATCH").json()["error"]["details"]
    assert [detail["target"] for detail in details] == ["UpdateVMSubscriptionMaximum"]
    assert envoy.request(VM.format("idle", "g", 0), method="PATCH").status == 200


def test_head_draws_on_the_same_buckets_as_get(envoy):
    for row in [row for row in OPERATIONS if row["method"] == "GET"]:
        own = {"subscriptionId": "head-" + row["operation"]}
        got, headed = call(envoy, row, **own), call(envoy, row | {"method": "HEAD"}, **own)
        assert remaining(headed) == [(label, left - 1) for label, left in remaining(got)], row["operation"]


def test_the_case_of_a_path_does_not_matter(envoy):
    path = VM.format("Mixed", "Group", "VM") + "/powerOff"
    replies = [envoy.request(spelling, method="POST") for spelling in [path, path.lower(), path.upper()]]
    assert [remaining(reply)[1][1] for reply in replies] == [11, 10, 9]


def test_a_route_that_is_in_no_table_passes_freely(envoy):
    reply = envoy.request("/subscriptions/s/providers/Microsoft.Compute/disks")
    assert (reply.status, reply.headers["x-ms-ratelimit-remaining-resource"]) == (200, None)

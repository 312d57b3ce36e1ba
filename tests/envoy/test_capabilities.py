"""A VM whose `capability_restriction_config` denies a host call."""

import re

import pytest

from harness import MODULE, Rejected, bucket

pytestmark = pytest.mark.own_runtime

WASI = {"clock_time_get", "random_get", "environ_sizes_get", "environ_get"}
EVERYTHING = {name.decode() for name in re.findall(rb"proxy_[a-z_]+", MODULE.read_bytes())} | WASI
ALWAYS = [
    "clock_time_get",
    "random_get",
    "proxy_get_current_time_nanoseconds",
    "proxy_get_header_map_pairs",
    "proxy_get_property",
    "proxy_set_shared_data",
    "proxy_set_tick_period_milliseconds",
    "proxy_send_local_response",
]
WAITS = {"limits": {"a": {"bucket": {"capacity": 1, "every": "1s", "max_wait": "1s"}}}}
FLEET = {"fleet": {"cluster": "upstream", "secret_env": "SECRET", "replicas": 1}, "limits": {"a": bucket(1)}}
SOMETIMES = {"proxy_continue_stream": WAITS, "proxy_http_call": FLEET, "environ_get": FLEET}


def without(*denied):
    """The options for a new VM, since Envoy keeps the capabilities of one that it has."""
    allowed = {"allowed_capabilities": {name: {} for name in EVERYTHING - set(denied)}}
    return {"plugin": {"capability_restriction_config": allowed}, "vm": {"vm_id": "-".join(denied)}}


def test_a_policy_is_refused_by_the_name_of_a_capability_that_it_needs_and_lacks(start_envoy):
    plain = {"limits": {"a": bucket(1)}}
    envoy = start_envoy(plain, fresh=True, **without(*SOMETIMES))
    assert envoy.repeat(2) == [200, 429]
    for name, policy in (dict.fromkeys(ALWAYS, plain) | SOMETIMES).items():
        with pytest.raises(
            Rejected, match=f"policy refused: capability_restriction_config must allow {name}\\b"
        ):
            envoy.update(policy, **without(name))

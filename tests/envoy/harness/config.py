"""Builds Envoy configs from the shipped envoy/envoy.yaml, so that tests run with what users get."""

import copy
import json
import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from .runtime import ROOT, as_native, for_runtime, is_wasm, typed

POLICIES = ROOT / "envoy/policies"
MODULE = Path(os.environ.get("TIDEGATE_WASM", ROOT / "dist/tidegate.wasm")).resolve()
SHIPPED = yaml.safe_load((ROOT / "envoy/envoy.yaml").read_text(encoding="utf-8"))["static_resources"]

# A route that Envoy answers itself, for tests that send more requests than the Python upstream keeps up with.
DIRECT = {"match": {"prefix": "/"}, "direct_response": {"status": 200}}

# For `manager=`: trust one balancer, so that a test can pose as any client through X-Forwarded-For.
BEHIND_BALANCER = {"xff_num_trusted_hops": 1}


def loopback(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def bucket(capacity, **fields):
    """A limit whose bucket gains nothing while a test runs, so that counts are exact."""
    return {"bucket": {"capacity": capacity, "every": "1h", "stepped": True}, **fields}


def by_path(limits, **policy):
    """A policy in which each limit applies under /NAME alone, so that many tests can share one Envoy."""
    rules = [{"name": n, "match": [{"path": [f"/{n}", f"/{n}/{{*rest}}"]}], "limits": [n]} for n in limits]
    return {"limits": limits, "rules": rules, **policy}


def manager_of(listener):
    return listener["filter_chains"][0]["filters"][0]["typed_config"]


def cluster(name, port, http2=False, **fields):
    """The shipped upstream cluster, pointed at a port on loopback."""
    endpoints = [{"lb_endpoints": [{"endpoint": {"address": loopback(port)}}]}]
    if http2:
        kind = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
        options = typed(kind, explicit_http_config={"http2_protocol_options": {}})
        fields["typed_extension_protocol_options"] = {kind: options}
    assignment = {"cluster_name": name, "endpoints": endpoints}
    return SHIPPED["clusters"][0] | {"name": name, "load_assignment": assignment} | fields


class Verbatim(str):
    """YAML text that goes into a config as it is, for Envoy's own parser to read."""


def tidegate(policy, as_json=False, name="tidegate", vm=None, plugin=None):
    """The shipped filter entry with another policy: a dict, YAML text, or the `Path` of a YAML file.

    With `as_json` it goes in a StringValue, and text is taken to be JSON already. `vm` and `plugin` add
    fields to Envoy's `vm_config` and to the plugin config that holds it.
    """
    filters = manager_of(SHIPPED["listeners"][0])["http_filters"]
    entry = copy.deepcopy(next(filter(is_wasm, filters)))
    if isinstance(policy, Path):
        text = policy.read_text(encoding="utf-8")
        policy = yaml.safe_load(text) if as_json else text
    config = entry["typed_config"]["config"]
    if as_json:
        text = policy if isinstance(policy, str) else json.dumps(policy)
        config["configuration"] = typed("google.protobuf.StringValue", value=text)
    else:
        value = Verbatim(textwrap.dedent(policy)) if isinstance(policy, str) else policy
        config["configuration"] = typed("google.protobuf.Struct", value=value)
    config["vm_config"] |= {"code": {"local": {"filename": str(MODULE)}}, **(vm or {})}
    config |= {"name": name, **(plugin or {})}
    return entry | {"name": name}


@dataclass
class Listener:
    """The shipped listener, with a policy (None for no Tidegate at all) and whatever a test adds."""

    policy: object = None
    as_json: bool = False
    vm: dict = field(default_factory=dict)
    plugin: dict = field(default_factory=dict)
    # A native module, to run in place of the wasm one.
    library: Path | None = None
    # HTTP filters on either side of Tidegate.
    before: list = field(default_factory=list)
    after: list = field(default_factory=list)
    # Tried before the route that sends everything to the `upstream` cluster.
    routes: list = field(default_factory=list)
    # Fields of the HTTP connection manager, of the filter chain, and of the listener itself.
    manager: dict = field(default_factory=dict)
    chain: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)

    def variables(self):
        """What its VMs are given, which the native module needs in Envoy's own environment."""
        others = [
            it["typed_config"]["config"]["vm_config"] for it in filter(is_wasm, self.before + self.after)
        ]
        given = [vm.get("environment_variables", {}).get("key_values", {}) for vm in [*others, self.vm]]
        return {name: value for values in given for name, value in values.items()}

    def build(self, access_log, version, vm_suffix=""):
        listener = copy.deepcopy(SHIPPED["listeners"][0]) | self.fields
        listener["address"] = loopback(0)
        listener["filter_chains"][0] |= self.chain
        manager = manager_of(listener)
        cors, *_, router = manager["http_filters"]
        ours = []
        if self.policy is not None:
            ours = [tidegate(self.policy, self.as_json, vm=self.vm, plugin=self.plugin)]
            ours = as_native(ours[0], self.library) if self.library else ours
        manager["http_filters"] = copy.deepcopy([cors, *self.before, *ours, *self.after, router])
        for entry in filter(is_wasm, manager["http_filters"]):
            entry["typed_config"]["config"]["vm_config"]["vm_id"] += vm_suffix
        # Envoy ignores an update that changes nothing.
        manager["route_config"]["name"] = f"version-{version}"
        manager["route_config"]["virtual_hosts"][0]["routes"][:0] = self.routes
        log_format = manager["access_log"][0]["typed_config"]["log_format"]
        kind = "envoy.extensions.access_loggers.file.v3.FileAccessLog"
        to_file = typed(kind, path=str(access_log), log_format=log_format)
        manager["access_log"] = [{"name": "file", "typed_config": to_file}]
        manager |= self.manager
        return typed("envoy.config.listener.v3.Listener", **listener)


def to_yaml(config):
    texts = []

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data):
            return True

    def stand_in(dumper, text):
        texts.append(text)
        return dumper.represent_str(f"VERBATIM-{len(texts) - 1}")

    def paste(line):
        return f"{line[1]}value:\n{textwrap.indent(texts[int(line[2])], line[1] + '  ')}"

    Dumper.add_representer(Verbatim, stand_in)
    return re.sub(
        r"(?m)^( +)value: VERBATIM-(\d+)$",
        paste,
        yaml.dump(for_runtime(config), Dumper=Dumper, sort_keys=False),
    )

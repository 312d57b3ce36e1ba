"""Which module the tests run. With TIDEGATE_RUNTIME=native, each wasm filter in a config becomes native."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
RUNTIME = os.environ.get("TIDEGATE_RUNTIME", "wasm")
NATIVE = {"wasm": False, "native": True}[RUNTIME]
LIBRARY = Path(os.environ.get("TIDEGATE_LIBRARY", ROOT / "dist/libtidegate.so")).resolve()
# Unoptimised, and with the feature `forced-panics`.
TEST_LIBRARY = ROOT / "dist/test/libtidegate.so"
CLAIMS = "envoy.filters.http.jwt_authn"
NESTED = re.compile(r"(?<!_)metadata\.filter_metadata\.((?:[\w-]|\\+\.)+)\.[\w-]+\.\w")


def typed(kind, **fields):
    return {"@type": f"type.googleapis.com/{kind}", **fields}


def is_wasm(entry):
    return isinstance(entry, dict) and entry.get("typed_config", {}).get("@type", "").endswith(".Wasm")


def copy_of(namespace):
    """The filter that lets the native module read inside a namespace of metadata."""
    value = {
        "object_key": f"tidegate.metadata.{namespace}",
        "factory_key": "envoy.string",
        "skip_if_empty": True,
        "format_string": {
            "omit_empty_values": True,
            "text_format_source": {"inline_string": f"%DYNAMIC_METADATA({namespace})%"},
        },
    }
    config = typed("envoy.extensions.filters.http.set_filter_state.v3.Config", on_request_headers=[value])
    return {"name": f"copy.{namespace}", "typed_config": config}


def as_native(entry, library=LIBRARY):
    """The filters that take the place of Tidegate's wasm filter."""
    plugin = entry["typed_config"]["config"]
    config = typed(
        "envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter",
        dynamic_module_config={
            "module": {"local": {"filename": str(library)}},
            "metrics_namespace": "wasmcustom",
        },
        filter_name="tidegate",
    )
    if "configuration" in plugin:
        config["filter_config"] = plugin["configuration"]
    text = str(plugin.get("configuration"))
    namespaces = {name.replace("\\", "") for name in NESTED.findall(text)}
    namespaces |= {CLAIMS} if "jwt:" in text else set()
    return [*map(copy_of, sorted(namespaces)), entry | {"typed_config": config}]


def for_runtime(config):
    if isinstance(config, list) and NATIVE:
        return [new for old in config for new in (as_native(old) if is_wasm(old) else [for_runtime(old)])]
    if isinstance(config, dict) and NATIVE:
        return {name: for_runtime(value) for name, value in config.items()}
    return config

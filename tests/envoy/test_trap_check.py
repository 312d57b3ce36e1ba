"""The check that every test's Envoy gets at teardown does notice a trap."""

import pytest

from harness import bucket
from harness.trap import sized

pytestmark = pytest.mark.own_runtime


def section(number, *entries):
    return bytes([number]) + sized(bytes([len(entries)]) + b"".join(entries))


def trapping_module():
    """The least that Envoy loads, with `unreachable` as the body of its request callback."""
    functions = [b"proxy_abi_version_0_2_1", b"malloc", b"proxy_on_request_headers"]
    exports = [sized(name) + bytes([0, index]) for index, name in enumerate(functions)]
    return b"".join(
        [
            b"\0asm\1\0\0\0",
            section(1, b"\x60\0\0", b"\x60\1\x7f\1\x7f", b"\x60\3\x7f\x7f\x7f\1\x7f"),
            section(3, b"\0", b"\1", b"\2"),
            section(5, b"\0\1"),
            section(7, sized(b"memory") + b"\2\0", *exports),
            section(10, sized(b"\0\x0b"), sized(b"\0\x41\x08\x0b"), sized(b"\0\0\x0b")),
        ]
    )


def test_a_trap_fails_the_test(start_envoy, tmp_path):
    module = tmp_path / "trap.wasm"
    module.write_bytes(trapping_module())
    envoy = start_envoy(
        {"limits": {"a": bucket(1)}}, vm={"code": {"local": {"filename": str(module)}}}, fresh=True
    )
    envoy.check_for_traps()
    assert envoy.request().status == 503
    with pytest.raises(AssertionError, match="the VM trapped"):
        envoy.check_for_traps()
    envoy.expect_traps = True

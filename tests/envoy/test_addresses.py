"""`ip:HEADER`, with addresses as CDNs and gateways write them. Every bucket here holds one token."""

import pytest

from harness import bucket

# Each inner list is one client.
CLIENTS = {
    "cloudfront-viewer-address": [
        ["2001:db8:0:1:2:3:4:5:46532", "2001:db8:0:1::5:443"],
        ["2001:db8:0:2:2:3:4:5:46532"],
        ["2001:db8::1:2:3:4:443", "2001:db8::1:2:3:4:46532"],
        ["203.0.113.7:46532", "::ffff:203.0.113.7:443"],
    ],
    "forwarded": [
        ["for=203.0.113.7", 'for=10.0.0.1, By=10.0.0.2;For="203.0.113.7:80"', 'for="x, for=203.0.113.7'],
        ['for="[2001:db8:0:1::17]:4711";proto=https', "for=[2001:db8:0:1::18]"],
        ['for=203.0.113.8;host="a,for=203.0.113.7"'],
    ],
    "x-client": [
        ["203.0.113.7", '"203.0.113.7"', "[::ffff:cb00:7107]:80", "64:ff9b::203.0.113.7"],
        ["64:ff9b::203.0.113.8"],
        ["fe80::1%eth0", "[fe80::2%25eth0]:80"],
        ["2001:db8::1:2:3:4:443", "2001:db8:0:1:2:3:4:5:46532"],
    ],
}


@pytest.mark.parametrize("header", CLIENTS)
def test_each_client_has_one_bucket_however_its_address_is_written(start_envoy, header):
    envoy = start_envoy({"limits": {"a": bucket(1, key=[f"ip:{header}"], on_missing_key="reject")}})
    for forms in CLIENTS[header]:
        seen = [envoy.request("/", {header: form}).status for form in forms]
        assert seen == [200] + [429] * (len(forms) - 1), forms
    assert envoy.request("/", {header: "for=unknown"}).status == 400

"""Bans and `enforce_percent` across three Envoys and real Redis."""

import pytest

from harness import DIRECT, Request, bucket, by_path, free_port, wait_until
from harness.fleet import Store, environment, new_key, redis_cluster, settings
from harness.status import OPERATOR, STATUS

KEY, BAN = ["header:x-key"], {"after": 3, "within": "1h", "for": "10h"}
LIMITS = {
    "bucket": bucket(1, key=KEY, ban=BAN),
    "usage": {"key": KEY, "usage": {"limit": 1, "block_at": 1, "window": "1h"}, "ban": BAN},
    "staged": bucket(1, key=KEY, enforce_percent=40),
}
POLICY = by_path(LIMITS, fleet=settings(), status=STATUS)


@pytest.fixture(scope="module")
def fleet(start_shared_envoy, tmp_path_factory):
    port = free_port()
    with Store(tmp_path_factory.mktemp("store"), port) as store:
        store.start()
        options = {"vm": environment(), "clusters": [redis_cluster(port)], "routes": [DIRECT], "workers": 2}
        envoys = [start_shared_envoy(POLICY, **options) for _ in range(3)]
        for envoy in envoys:
            wait_until(lambda e=envoy: e.request("/bucket", new_key()).status == 200, envoy.log)
        yield envoys


def wait_for(envoy, limit, key, **expected):
    """Looks through the status page, which counts no refusal."""

    def standing():
        return envoy.request(f"/.tidegate/key?limit={limit}&header:x-key={key['x-key']}", OPERATOR).json()

    wait_until(lambda: expected.items() <= standing().items(), standing)


@pytest.mark.parametrize("limit", ["bucket", "usage"])
def test_a_refusal_on_each_proxy_bans_on_all_and_a_reset_on_one_lifts_it(fleet, limit):
    key = new_key()
    assert fleet[0].request(f"/{limit}", key).status == 200
    for envoy in fleet:
        # With usage, a proxy refuses only once it has heard of the others' charges.
        refusal = wait_until(
            lambda e=envoy: (it := e.request(f"/{limit}", key)).status == 429 and it, "a refusal"
        )
        assert refusal.retry_after <= 3720
    for envoy in fleet:
        wait_for(envoy, limit, key, banned=True)
        assert 35_000 < envoy.request(f"/{limit}", key).retry_after <= 36_001
    assert sum(envoy.count("banned", limit) for envoy in fleet) == 1
    reset = f"/.tidegate/reset?limit={limit}&header:x-key={key['x-key']}"
    assert fleet[1].request(reset, OPERATOR, "POST").json()["found"]
    for envoy in fleet:
        wait_for(envoy, limit, key, banned=False)
    wait_until(lambda: fleet[2].request(f"/{limit}", key).status == 200, "the reset")


def test_a_proxy_that_starts_later_learns_of_a_ban(fleet, tmp_path):
    key = new_key()
    assert fleet[0].repeat(4, "/bucket", key) == [200, 429, 429, 429]
    fleet[2].renew(tmp_path, fleet[2].listener)
    wait_until(lambda: fleet[2].request("/bucket", new_key()).status == 200, fleet[2].log)
    wait_for(fleet[2], "bucket", key, banned=True)
    assert fleet[2].request("/bucket", key).retry_after > 35_000


def test_a_key_is_on_the_same_side_of_a_rollout_on_every_proxy(fleet):
    requests = [Request("/staged", {"x-key": key}) for key in range(200)]
    assert {reply.status for reply in fleet[0].parallel(requests, 8)} == {200}
    sides = [[reply.status for reply in envoy.parallel(requests, 8)] for envoy in fleet]
    assert sides[0] == sides[1] == sides[2]
    assert 50 < sides[0].count(429) < 110

"""What a trap on one worker does under each of Envoy's failure policies."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import MODULE, bucket, by_path, wait_until
from harness.http2 import Http2
from harness.trap import TRAP_HEADERS, trapping_on_demand

pytestmark = pytest.mark.own_runtime

FAILURE_POLICIES = ["FAIL_CLOSED", "FAIL_OPEN", "FAIL_RELOAD"]
HOLD = {"x-reply-hold": 1}
LIMITS = {
    "slots": {"concurrency": {"max": 2}},
    "soon": {"bucket": {"capacity": 1, "every": "8s", "max_wait": "8s"}},
    "late": {"bucket": {"capacity": 1, "every": "1h", "max_wait": "24h"}},
    "spent": bucket(1),
    "ample": bucket(1000),
}
# Stands in for `stream_idle_timeout`, on the one route whose waiter is stranded.
IDLE = {"match": {"prefix": "/soon"}, "route": {"cluster": "upstream", "idle_timeout": "12s"}}


def connect_to_each_worker(envoy, cleanup):
    def accepted():
        stats = envoy.stats("listener.127.0.0.1_0.worker_")
        return {name: count for name, count in stats.items() if name.endswith("downstream_cx_total")}

    clients = {}
    for _ in range(60):
        before = accepted()
        client = cleanup.enter_context(Http2(envoy))
        assert client.request("/").status == 200
        [worker] = [name for name, count in accepted().items() if count > before.get(name, 0)]
        clients[worker] = client
        if len(clients) == envoy.workers:
            return clients.values()
    pytest.fail("every connection went to one worker")


class Aftermath:
    """Two workers each hold a slot and a waiting place, which is all there are. Then one traps."""

    def __init__(self, envoy):
        self.envoy = envoy
        with contextlib.ExitStack() as cleanup:
            self.doomed, self.healthy = connect_to_each_worker(envoy, cleanup)
            self._fill_and_trap()
            self._watch_counts_lapse()
            self._see_streams_out()

    def _fill_and_trap(self):
        for path in ["/spent", "/late", "/soon"]:
            assert self.healthy.request(path).status == 200
        self.doomed_holder = self.doomed.start("/slots/doomed", HOLD)
        self.doomed_waiter = self.doomed.start("/soon/stranded")
        self.healthy_holder = self.healthy.start("/slots/healthy", HOLD)
        self.healthy.start("/late")
        self.envoy.wait_for_count(2, "in_flight")
        self.envoy.wait_for_count(2, "waiting")
        self.trapped = self.doomed.request("/ample/trap", TRAP_HEADERS)
        self.on_healthy = [self.healthy.request(path) for path in ["/ample", "/spent"]]

    def _takes(self, path, gauge):
        """Whether one more request gets a slot or a place, which it then keeps."""
        before = self.envoy.count(gauge)
        call = self.healthy.start(path, HOLD)
        wait_until(lambda: call.done() or self.envoy.count(gauge) > before, f"{path} to be judged")
        assert not call.done() or call.reply().status == 429
        return not call.done()

    def _watch_counts_lapse(self):
        probes = {"in_flight": "/slots", "waiting": "/late"}
        self.lapsed_after, self.on_doomed = {}, []
        while len(self.lapsed_after) < len(probes) and time.monotonic() < self.trapped.sent_at + 40:
            self.on_doomed.append(self.doomed.request("/spent").status)
            for gauge, path in probes.items():
                if gauge not in self.lapsed_after and self._takes(path, gauge):
                    self.lapsed_after[gauge] = time.monotonic() - self.trapped.sent_at
            time.sleep(0.25)
        self.took_another = [self._takes(path, gauge) for gauge, path in probes.items()]

    def _see_streams_out(self):
        self.doomed_waiter.reply()
        self.envoy.upstream.release()
        self.doomed_holder.reply()
        self.healthy_holder.reply()


@pytest.fixture(scope="module")
def aftermaths(start_shared_envoy, tmp_path_factory):
    """All three side by side, so that the wait for counts to lapse is paid once."""
    module = tmp_path_factory.mktemp("trap") / "tidegate.wasm"
    module.write_bytes(trapping_on_demand(MODULE.read_bytes()))
    envoys = {}
    for name in FAILURE_POLICIES:
        envoys[name] = start_shared_envoy(
            by_path(LIMITS, max_waiting=2),
            vm={"code": {"local": {"filename": str(module)}}},
            plugin={"failure_policy": name},
            routes=[IDLE],
            workers=2,
        )
        envoys[name].expect_traps = True
    with ThreadPoolExecutor(len(envoys)) as pool:
        return dict(zip(envoys, pool.map(Aftermath, envoys.values()), strict=True))


@pytest.fixture(params=FAILURE_POLICIES)
def after(request, aftermaths):
    return aftermaths[request.param]


def test_the_shipped_module_does_not_trap_on_demand(start_envoy):
    envoy = start_envoy({"limits": {"a": bucket(1)}})
    assert envoy.repeat(2, "/", TRAP_HEADERS) == [200, 429]
    envoy.check_for_traps()


def test_the_other_worker_goes_on_with_the_same_state(after):
    assert "Function: proxy_on_request_headers failed" in after.envoy.log()
    assert [reply.status for reply in after.on_healthy] == [200, 429]
    assert after.healthy_holder.reply().status == 200


def test_the_dead_workers_slot_and_place_lapse_and_the_live_workers_do_not(after):
    assert set(after.lapsed_after) == {"in_flight", "waiting"}
    # They last 15 s from their last renewal, which comes while 10 s are left.
    assert all(9 < seconds < 25 for seconds in after.lapsed_after.values()), after.lapsed_after
    assert after.took_another == [False, False]


def test_the_gauges_keep_what_the_dead_worker_held(after):
    wait_until(lambda: not after.envoy.stat("http.main.downstream_rq_active"), "every stream to end")
    after.envoy.wait_for_count(1, "waiting")
    after.envoy.wait_for_count(1, "in_flight")


def test_the_dead_workers_waiter_is_never_sent_and_ends_at_the_idle_timeout(after):
    assert "/soon/stranded" not in after.envoy.upstream.paths
    assert after.doomed_waiter.reply().elapsed > 11.9
    assert after.doomed_waiter.reply().status == 503


def test_the_request_that_trapped_and_one_in_flight_beside_it_get_503(after):
    assert (after.trapped.status, after.doomed_holder.reply().status) == (503, 503)
    assert "/ample/trap" not in after.envoy.upstream.paths
    assert after.envoy.upstream.paths.count("/slots/doomed") == 1
    assert after.envoy.logged("/slots/doomed")["response_code_details"] == "wasm_fail_stream"


def test_fail_closed_answers_503_on_that_worker_from_then_on(aftermaths):
    assert set(aftermaths["FAIL_CLOSED"].on_doomed) == {503}


def test_fail_open_lets_that_worker_pass_what_is_over_its_limit(aftermaths):
    assert set(aftermaths["FAIL_OPEN"].on_doomed) == {200}


def test_fail_reload_answers_503_briefly_and_then_enforces_what_was_spent_before(aftermaths):
    after = aftermaths["FAIL_RELOAD"]
    seen = after.on_doomed
    assert set(seen[:8]) <= {503, 429}
    assert set(seen[8:]) == {429}
    assert after.envoy.stat("wasm.tidegate.vm_reload_success") == 1

"""The same traffic through nginx and through Tidegate, each with its config from docs/migrating.md."""

import contextlib
import socket
import subprocess
import time
from collections import defaultdict

from harness import Call, Client, Request, Upstream, free_port, require, sleep_until, wait_until
from harness.cli import tidegate
from harness.migrating import examples

# The second at which each wave is sent, and each client's requests in it. The page's rate is one request in
# 2 s, and each wave comes a second or more before any bucket's next token, so it may be almost that late.
WAVES = {0: {"heavy": 6, "light": 1}, 3: {"heavy": 3, "light": 0}, 7: {"heavy": 3, "light": 3}}

# nginx keeps time in whole milliseconds, and reads its clock once for a batch of events.
EARLY = 0.1

# For each location, client and wave, the seconds at which requests reach the upstream. The rest get 503.
PASSED = {
    ("login", "heavy"): [[0], [3], [7]],
    ("login", "light"): [[0], [], [7]],
    ("api", "heavy"): [[0, 0, 0, 0], [3], [7, 7]],
    ("api", "light"): [[0], [], [7, 7, 7]],
    ("export", "heavy"): [[0, 2, 4, 6], [8], [10, 12]],
    ("export", "light"): [[0], [], [7, 9, 11]],
    ("search", "heavy"): [[0, 0, 2, 4], [6], [8, 10]],
    ("search", "light"): [[0], [], [7, 7, 9]],
}


@contextlib.contextmanager
def nginx(directory, http):
    """Yields a `Client` for it, and its `Upstream`. Both its logs go to `nginx.log`, as in a container."""
    port, upstream, log = free_port(), Upstream(), directory / "nginx.log"
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr info; events {{}}
        http {{
            access_log {log};
            {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            upstream app {{ server 127.0.0.1:{upstream.port}; }}
            {http.replace("listen 80;", f"listen 127.0.0.1:{port};")}
        }}""")
    with log.open("a") as output:
        process = subprocess.Popen([require("nginx"), "-p", directory, "-c", "nginx.conf"], stderr=output)
    try:
        wait_until((directory / "nginx.pid").exists, log.read_text)
        yield Client(port), upstream
    finally:
        process.kill()
        process.wait()
        upstream.stop()


def send_waves(proxy, upstream, network):
    """What passed, in the form of `PASSED`. The clients' addresses are in 127.0.`network`.0/24."""
    hosts = {"heavy": f"127.0.{network}.2", "light": f"127.0.{network}.3"}

    def connect(client):
        return socket.create_connection(("127.0.0.1", proxy.port), 90, source_address=(hosts[client], 0))

    waves = {
        second: [
            (f"/{place}/{client}/{second}", connect(client))
            for place, client in PASSED
            for _ in range(counts[client])
        ]
        for second, counts in WAVES.items()
    }
    upstream.arrivals.clear()
    start, calls = time.monotonic(), []
    for second, wave in waves.items():
        sleep_until(start + second)
        calls += [Call(connection, Request(path)) for path, connection in wave]
    answers = sorted(call.reply().status for call in calls)
    passed = len(upstream.arrivals)
    assert answers == [200] * passed + [503] * (len(calls) - passed)
    seconds = defaultdict(list)
    for arrival in upstream.arrivals:
        seconds[arrival.path].append(int(arrival.at - start + EARLY))
    return {
        (place, client): [seconds[f"/{place}/{client}/{wave}"] for wave in WAVES] for place, client in PASSED
    }


def test_limit_req_and_the_policy_pass_the_same_requests_at_the_same_times(start_envoy, tmp_path):
    config, policy = examples("Limit each client's rate")
    envoy = start_envoy(policy)
    with nginx(tmp_path, config) as theirs:
        for name, (proxy, upstream) in {"nginx": theirs, "Tidegate": (envoy, envoy.upstream)}.items():
            # A stall of a second spoils a run, so new clients try again. A real difference spoils all.
            for network in range(1, 5):
                if (passed := send_waves(proxy, upstream, network)) == PASSED:
                    break
            assert passed == PASSED, name

    (tmp_path / "policy.yaml").write_text(policy)
    lines = (tmp_path / "nginx.log").read_text().splitlines()
    own = sum(not line.startswith("127.") for line in lines)
    report = tidegate("replay", tmp_path / "policy.yaml", tmp_path / "nginx.log", "--json")
    assert own > 0
    assert (report["requests"], report["ignored"]) == (len(lines) - own, own)


def hold_in_turn(proxy, upstream, keys):
    """Each request's status, while the upstream holds all those before it."""
    calls = []
    for number, key in enumerate(keys):
        calls.append(proxy.start(f"/{number}", {"x-reply-hold": 1} | ({"x-api-key": key} if key else {})))
        wait_until(
            lambda path=f"/{number}": calls[-1].done() or path in upstream.paths, "an answer or an arrival"
        )
    upstream.release()
    return [call.reply().status for call in calls]


def test_limit_conn_and_the_policy_pass_the_same_requests(start_envoy, tmp_path):
    config, policy = examples("Limit requests in flight, by API key and in all")
    keys = ["a", "a", "a", None, None, None, "b", "b", None]
    envoy = start_envoy(policy)
    with nginx(tmp_path, config) as theirs:
        expected = hold_in_turn(*theirs, keys)
    assert expected == [200, 200, 429, 200, 200, 200, 200, 429, 429]
    assert hold_in_turn(envoy, envoy.upstream, keys) == expected

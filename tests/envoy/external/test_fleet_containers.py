"""envoy/fleet/compose.yaml as shipped, and then with its Redis killed, paused and cut off under load."""

import contextlib
import itertools
import os
import secrets
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from harness import Client, free_port, require, statuses, wait_until
from harness.config import is_wasm, manager_of, to_yaml
from harness.envoy import TRAP, envoy_binary
from harness.fleet import (
    EXAMPLE,
    MODES,
    SECRET,
    assert_each_mode_holds,
    assert_twelve_pass,
    filter_per_mode,
    new_key,
    seconds_until_shared,
    wait_for_outage,
)
from harness.image import image_of

pytestmark = pytest.mark.own_runtime

TIMEOUT = 1


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    programs = {"envoy": envoy_binary(), "redis-server": require("redis-server")}
    with image_of(tmp_path_factory.mktemp("image"), programs) as name:
        yield name


def docker(*arguments):
    subprocess.run(["docker", *arguments], check=True, stdout=subprocess.DEVNULL)


def is_serving(proxy):
    """Docker accepts connections before Envoy does. No filter sees this request."""
    return proxy.raw(b"\0").startswith(b"HTTP/1.1 400")


@contextlib.contextmanager
def running(directory, image, volumes=()):
    """Gives the three proxies, Redis's container and their network."""
    project, ports = f"tidegate{secrets.token_hex(4)}", [free_port() for _ in range(3)]
    # No name is looked up outside the project, even while Redis is gone.
    envoy = {"dns": ["127.0.0.1"], "dns_search": ["."], "volumes": list(volumes)}
    redis = {"container_name": f"{project}-redis", "tmpfs": ["/data:mode=1777"], "working_dir": "/data"}
    override = directory / "override.yaml"
    override.write_text(to_yaml({"services": {f"envoy-{n}": envoy for n in "123"} | {"redis": redis}}))
    variables = {"ENVOY_IMAGE": image, "REDIS_IMAGE": image, "TIDEGATE_SECRET": SECRET}
    variables |= {f"TIDEGATE_PORT_{n}": str(port) for n, port in enumerate(ports, 1)}
    command = [require("docker-compose"), "-p", project, "-f", EXAMPLE / "compose.yaml", "-f", override]

    def compose(*arguments):
        return subprocess.check_output([*command, *arguments], env=os.environ | variables, text=True)

    try:
        compose("up", "--detach")
        proxies = [Client(port) for port in ports]
        wait_until(lambda: all(map(is_serving, proxies)), lambda: compose("logs"), timeout=120)
        yield proxies, redis["container_name"], f"{project}_default"
        assert not TRAP.search(compose("logs"))
    finally:
        compose("down", "--timeout", "0", "--volumes")


def test_the_three_envoys_of_the_compose_file_pass_twelve_requests_between_them(tmp_path, image):
    with running(tmp_path, image) as (proxies, *_):
        replies = [proxy.request("/") for proxy in proxies * 5]
    assert [reply.status for reply in replies] == [200] * 12 + [429] * 3
    assert [reply.remaining for reply in replies[:12]] == list(range(11, -1, -1))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, image):
    config = yaml.safe_load((EXAMPLE / "envoy.yaml").read_text())
    manager = manager_of(config["static_resources"]["listeners"][0])
    shipped = next(filter(is_wasm, manager["http_filters"]))["typed_config"]["config"]["vm_config"]
    filters = filter_per_mode(f"{TIMEOUT}s")
    for entry in filters:
        entry["typed_config"]["config"]["vm_config"] = shipped
    manager["http_filters"][:-1] = filters
    del manager["access_log"]
    directory = tmp_path_factory.mktemp("fleet")
    (directory / "envoy.yaml").write_text(to_yaml(config))
    with running(directory, image, [f"{directory}/envoy.yaml:/etc/tidegate/envoy.yaml:ro"]) as fleet:
        yield fleet


@contextlib.contextmanager
def load(proxies):
    """Up to 100 requests a second to each proxy, for two minutes at most: new keys, usage and a hot key."""
    replies, done, hot = [], threading.Event(), new_key()

    def send(proxy, mode):
        limits = itertools.cycle(["hot", "hot", "small", "hot", "hot", "usage"])
        for limit in itertools.islice(limits, 4000):
            replies.append((mode, proxy.request(f"/{mode}/{limit}", hot if limit == "hot" else new_key())))
            if done.wait(0.03):
                break

    with ThreadPoolExecutor(len(proxies) * len(MODES)) as pool:
        senders = [pool.submit(send, proxy, mode) for proxy in proxies for mode in MODES]
        try:
            yield replies
        finally:
            done.set()
        for sender in senders:
            sender.result()


@pytest.mark.parametrize(
    ("harm", "mend"),
    [
        ("kill {redis}", "start {redis}"),
        ("pause {redis}", "unpause {redis}"),
        ("network disconnect {network} {redis}", "network connect --alias redis {network} {redis}"),
    ],
    ids=["killed", "paused", "cut-off"],
)
def test_an_outage_under_load(fleet, harm, mend):
    proxies, redis, network = fleet
    seconds_until_shared(proxies)
    with load(proxies) as replies:
        wait_until(lambda: len(replies) > 200, "the load to build up")
        docker(*harm.format(redis=redis, network=network).split())
        try:
            wait_for_outage(proxies)
            opened = time.monotonic()
            assert_each_mode_holds(proxies)
            # Long enough for every lease to lapse, and for several tests of the link to fail.
            time.sleep(3)
            mended = time.monotonic()
        finally:
            docker(*mend.format(redis=redis, network=network).split())
        assert seconds_until_shared(proxies) < 5
        # A call that began in the outage can still time out, and its requests are then judged locally.
        time.sleep(2 * TIMEOUT)
        assert_twelve_pass(proxies)
    for mode in MODES:
        own = [reply for name, reply in replies if name == mode]
        assert set(statuses(own)) == ({200, 429} if mode == "deny" else {200})
        assert max(reply.elapsed for reply in own) < 2 * TIMEOUT + 3
        during = [reply for reply in own if opened + 1.5 < reply.sent_at and reply.received_at < mended]
        assert set(statuses(during)) == ({429} if mode == "deny" else {200})
        assert sorted(reply.elapsed for reply in during)[len(during) // 2] < TIMEOUT / 2

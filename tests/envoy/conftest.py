"""Fixtures that start Envoys and upstreams, and that fail a test whose Envoy trapped."""

import contextlib
import dataclasses
import resource

import pytest

pytest.register_assert_rewrite("harness")

from harness import Envoy, Listener, Upstream  # noqa: E402
from harness.egress import Egress  # noqa: E402

LISTENER_FIELDS = {field.name for field in dataclasses.fields(Listener)}

# Some tests hold a few thousand connections, and many systems start a process with room for 1,024 or fewer.
_, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit if 0 < hard_limit < 10240 else 10240, hard_limit))


@pytest.fixture(scope="session")
def idle_envoys():
    """V8 takes seconds to compile the module, but only once in each process, so tests pass processes on."""
    idle = []
    yield idle
    for envoy in idle:
        envoy.stop()
        envoy.upstream.stop()


def envoy_factory(tmp_path_factory, idle):
    def finish(envoy, is_reusable, owns_upstream=True):
        if is_reusable and envoy.comes_to_rest():
            idle.append(envoy)
        else:
            envoy.stop()
            if owns_upstream:
                envoy.upstream.stop()
        envoy.check_for_traps()

    def start(policy, upstream=None, fresh=False, **options):
        listener = Listener(policy, **{name: options.pop(name) for name in LISTENER_FIELDS & set(options)})
        directory = tmp_path_factory.mktemp("envoy")
        is_reusable = not (options or upstream or fresh or listener.library)
        if is_reusable and idle:
            envoy = idle.pop()
            cleanup.callback(finish, envoy, is_reusable)
            envoy.renew(directory, listener)
        else:
            envoy = Envoy(directory, listener, upstream or Upstream(), **options)
            cleanup.callback(finish, envoy, is_reusable, owns_upstream=not upstream)
            envoy.launch()
        return envoy

    with contextlib.ExitStack() as cleanup:
        yield start


@pytest.fixture
def start_envoy(tmp_path_factory, idle_envoys):
    """`start_envoy(policy, **options)`, with the options of `Listener` and `Envoy`.

    Each Envoy gets an `Upstream` of its own, at `envoy.upstream`, unless `upstream=` gives it one. With
    only `Listener` options it may be an earlier test's process, renewed; `fresh=True` asks for a new one.
    """
    yield from envoy_factory(tmp_path_factory, idle_envoys)


@pytest.fixture(scope="module")
def start_shared_envoy(tmp_path_factory, idle_envoys):
    """The same, for a fixture that the tests of one file share."""
    yield from envoy_factory(tmp_path_factory, idle_envoys)


@pytest.fixture
def start_egress(tmp_path_factory):
    """`start_egress(**options)` runs envoy/egress.yaml against stand-ins, with the options of `Egress`."""
    with contextlib.ExitStack() as cleanup:

        def start(**options):
            envoy = Egress(tmp_path_factory.mktemp("egress"), **options)
            cleanup.callback(envoy.close)
            envoy.launch()
            return envoy

        yield start

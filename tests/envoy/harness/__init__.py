"""Runs the built module in real Envoy. The fixtures that hand these out are in conftest.py."""

from .client import Call, Client, Reply, Request, statuses
from .config import (
    BEHIND_BALANCER,
    DIRECT,
    MODULE,
    POLICIES,
    ROOT,
    Listener,
    bucket,
    by_path,
    cluster,
    tidegate,
    typed,
)
from .envoy import Envoy, Rejected
from .ports import free_port
from .runtime import LIBRARY, NATIVE
from .support import require, sleep_until, wait_until
from .upstream import RESET, Arrival, Response, Upstream

__all__ = [
    "BEHIND_BALANCER",
    "DIRECT",
    "LIBRARY",
    "MODULE",
    "NATIVE",
    "POLICIES",
    "RESET",
    "ROOT",
    "Arrival",
    "Call",
    "Client",
    "Envoy",
    "Listener",
    "Rejected",
    "Reply",
    "Request",
    "Response",
    "Upstream",
    "bucket",
    "by_path",
    "cluster",
    "free_port",
    "require",
    "sleep_until",
    "statuses",
    "tidegate",
    "typed",
    "wait_until",
]

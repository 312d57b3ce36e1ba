"""A real gRPC server and client, with bytes for messages."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from .config import cluster

GRPC_ROUTE = {"match": {"prefix": "/", "grpc": {}}, "route": {"cluster": "grpc"}}


@contextlib.contextmanager
def grpc_upstream():
    """Serves test.Echo/Say, and yields the options that make `start_envoy` send gRPC calls to it.

    A call's `reply-cost` metadata comes back as the trailer `x-cost`. With `reply-exhausted` it ends in
    RESOURCE_EXHAUSTED, with `reply-trailer-NAME` as trailers, and after a message if that is `late`.
    """

    def say(message, context):
        asked = dict(context.invocation_metadata())
        if cost := asked.get("reply-cost"):
            context.set_trailing_metadata([("x-cost", cost)])
        if when := asked.get("reply-exhausted"):
            if when == "late":
                yield message
            prefix = "reply-trailer-"
            context.set_trailing_metadata(
                [(k.removeprefix(prefix), v) for k, v in asked.items() if prefix in k]
            )
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "from the server")
        yield message

    methods = {"Say": grpc.unary_stream_rpc_method_handler(say)}
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("test.Echo", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield {"clusters": [cluster("grpc", port, http2=True)], "routes": [GRPC_ROUTE]}
    finally:
        server.stop(None).wait()


@contextlib.contextmanager
def grpc_client(envoy):
    """Yields test.Echo/Say, called through Envoy."""
    with grpc.insecure_channel(f"127.0.0.1:{envoy.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel.unary_unary("/test.Echo/Say")

"""A stand-in for OpenAI's and Anthropic's APIs. A test tells it how to answer in the request's headers.

x-tokens: 100 20        the input and output tokens that it reports, or `none`
x-cached: 800 4000      for Anthropic, the tokens written to the cache and read from it
x-text: 5000            the bytes of text in its answer
x-stall: 1              it stops before the counts, until the caller has gone
x-linger: 1             it sends every event, and then leaves the stream open
x-gather: 1             it answers once `gathering` has its number of calls
x-gzip: always          it compresses whatever the request accepts
x-status: 400           an error
"""

import contextlib
import json
import random
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chat(text, usage, request):
    usage = usage and {"prompt_tokens": usage["input_tokens"], "completion_tokens": usage["output_tokens"]}
    whole = {"choices": [{"index": 0, "message": {"role": "assistant", "content": text}}], "usage": usage}
    first = [{"choices": [{"index": 0, "delta": {"content": text}}], "usage": None}]
    is_asked = request.get("stream_options", {}).get("include_usage")
    return whole, first, [*([{"choices": [], "usage": usage}] if usage and is_asked else []), "[DONE]"]


def responses(text, usage, _):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    whole = {"output": output, "usage": usage}
    first = [
        {"type": "response.created", "response": {"output": [], "usage": None}},
        {"type": "response.output_text.delta", "delta": text},
    ]
    return whole, first, [{"type": "response.completed", "response": whole}]


def messages(text, usage, _):
    message = {"type": "message", "role": "assistant", "content": []}
    first = [
        {"type": "message_start", "message": message | {"usage": usage and usage | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
    ]
    counted = usage and {"output_tokens": usage["output_tokens"]}
    last = [{"type": "message_delta", "delta": {}, "usage": counted}, {"type": "message_stop"}]
    return message | {"content": [{"type": "text", "text": text}], "usage": usage}, first, last


def embeddings(_, usage, __):
    return {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": usage["input_tokens"]}}, [], []


APIS = {"completions": chat, "responses": responses, "messages": messages, "embeddings": embeddings}


def event(data):
    if isinstance(data, str):
        return f"data: {data}\n\n".encode()
    return ((f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n").encode()


class Call(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        asked = self.headers
        request = json.loads(self.rfile.read(int(asked["content-length"])))
        self.server.calls.append(asked)
        if "x-gather" in asked:
            self.server.gathering.wait(30)
        names = ["input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"]
        counts = f"{asked.get('x-tokens', '100 20')} {asked.get('x-cached', '')}".split()
        usage = None if "none" in counts else dict(zip(names, map(int, counts), strict=False))
        text = random.Random(0).randbytes(int(asked.get("x-text", 10)) // 2).hex()
        whole, first, last = APIS[self.path.rpartition("/")[2]](text, usage, request)
        if "x-status" in asked:
            whole = {"error": {"message": "The prompt is too long."}}
        is_stream = request.get("stream")
        if "x-stall" in asked and not is_stream:
            return self.wait_for_the_end()
        self.begin("text/event-stream" if is_stream else "application/json")
        for part in map(event, first) if is_stream else [json.dumps(whole).encode()]:
            self.send(part)
        if "x-stall" in asked:
            return self.wait_for_the_end()
        for part in map(event, last) if is_stream else []:
            self.send(part)
        if "x-linger" in asked:
            return self.wait_for_the_end()
        if self.packer:
            self.chunk(self.packer.flush())
        self.chunk(b"")

    def begin(self, content_type):
        self.send_response(int(self.headers.get("x-status", 200)))
        self.send_header("content-type", f"{content_type}; charset=utf-8")
        self.send_header("cache-control", "no-cache, no-transform")
        self.send_header("transfer-encoding", "chunked")
        accepted = self.headers.get("accept-encoding", "gzip").replace("identity", "")
        coding = "gzip" if "x-gzip" in self.headers or "gzip" in accepted else accepted
        self.packer = coding and zlib.compressobj(wbits={"gzip": 31, "deflate": 15}[coding])
        if coding:
            self.send_header("content-encoding", coding)
        self.end_headers()

    def send(self, data):
        self.chunk(self.packer.compress(data) + self.packer.flush(zlib.Z_SYNC_FLUSH) if self.packer else data)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def wait_for_the_end(self):
        self.close_connection = True
        self.rfile.read(1)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def model_server():
    """Yields a server on loopback, with its `port` and the headers of its `calls`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Call) as server:
        server.socket.listen(64)
        server.port, server.calls = server.server_address[1], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

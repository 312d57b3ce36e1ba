"""An HTTP/2 client that keeps many streams open on one connection, without a thread for each."""

import contextlib
import socket
import threading
import time
from email.message import Message

import h2.config
import h2.connection
import h2.errors
import h2.events

from .client import TIMEOUT, Reply, Request, as_bytes, header_pairs


class Stream:
    def __init__(self, client, stream_id, body, trailers):
        self._client, self._id, self.trailers = client, stream_id, trailers
        self.unsent = memoryview(body)
        self.ended = threading.Event()
        self.partial = Reply(0, Message(), b"", time.monotonic(), 0)

    def done(self):
        return self.ended.is_set()

    def reply(self):
        """A stream that was reset before its headers came has status 0."""
        assert self.ended.wait(TIMEOUT), "the stream did not end"
        return self.partial

    def hang_up(self):
        with self._client.sending() as connection:
            self.unsent = b""
            connection.reset_stream(self._id, h2.errors.ErrorCodes.CANCEL)


class Http2:
    """One cleartext connection, as a context manager. `start` and `request` are as on `Client`."""

    def __init__(self, envoy):
        self._socket = envoy.connect()
        # A connection may be quiet for long. `Stream.reply` has the timeout.
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = h2.config.H2Configuration(validate_outbound_headers=False, validate_inbound_headers=False)
        self._connection = h2.connection.H2Connection(config)
        # Envoy's GOAWAY after an update lets open streams finish, but h2 would treat it as the end.
        self._connection._frame_dispatch_table[h2.connection.GoAwayFrame] = lambda frame: ([], [])
        self._lock = threading.Lock()
        self._is_corked = False
        self._streams, self._uploads = {}, {}
        with self.sending() as connection:
            connection.initiate_connection()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()

    @contextlib.contextmanager
    def sending(self):
        with self._lock:
            yield self._connection
            self._upload()
            if not self._is_corked:
                self._socket.sendall(self._connection.data_to_send())

    @contextlib.contextmanager
    def corked(self):
        """Requests started inside are sent together at its end, however long they took to encode."""
        self._is_corked = True
        yield
        with self.sending():
            self._is_corked = False

    def start(self, *args, trailers=(), **kwargs):
        """`trailers` follow a body, which then has no Content-Length."""
        request = Request(*args, **kwargs)
        headers = [(":method", request.method), (":scheme", "http"), (":authority", "api.example.com")]
        headers += [(":path", request.path), *header_pairs(request.headers)]
        if request.body and not trailers:
            headers.append(("content-length", len(request.body)))
        with self.sending() as connection:
            stream_id = connection.get_next_available_stream_id()
            stream = self._streams[stream_id] = Stream(self, stream_id, request.body, header_pairs(trailers))
            encoded = [(name, as_bytes(value)) for name, value in headers]
            connection.send_headers(stream_id, encoded, end_stream=not request.body)
            if request.body:
                self._uploads[stream_id] = stream
        return stream

    def request(self, *args, **kwargs):
        return self.start(*args, **kwargs).reply()

    def _upload(self):
        """Sends as much of each body as flow control allows."""
        connection = self._connection
        for stream_id, stream in list(self._uploads.items()):
            while stream.unsent and (window := connection.local_flow_control_window(stream_id)) > 0:
                size = min(window, connection.max_outbound_frame_size)
                chunk, stream.unsent = stream.unsent[:size], stream.unsent[size:]
                connection.send_data(
                    stream_id, bytes(chunk), end_stream=not (stream.unsent or stream.trailers)
                )
                if stream.trailers and not stream.unsent:
                    connection.send_headers(stream_id, stream.trailers, end_stream=True)
            if not stream.unsent:
                del self._uploads[stream_id]

    def _read(self):
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 16):
                with self.sending() as connection:
                    for event in connection.receive_data(data):
                        self._handle(event)
        for stream in self._streams.values():
            stream.ended.set()

    def _handle(self, event):
        stream = self._streams.get(getattr(event, "stream_id", None))
        match event:
            case h2.events.ResponseReceived(headers=headers):
                for name, value in headers:
                    stream.partial.headers[name.decode()] = value.decode("latin-1")
                stream.partial.status = int(stream.partial.headers[":status"])
            case h2.events.DataReceived(data=data):
                stream.partial.body += data
                self._connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.StreamEnded() | h2.events.StreamReset() if not stream.done():
                stream.partial.received_at = time.monotonic()
                stream.unsent = b""
                stream.ended.set()

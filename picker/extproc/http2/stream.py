"""One gRPC call on one HTTP/2 stream: its messages, and its flow control in both directions."""

import logging
import struct
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from picker.extproc.buffers import Buffers
from picker.extproc.call import Handler, Methods, Status
from picker.extproc.http2 import frames
from picker.extproc.http2.frames import MAX_FRAME_BYTES, STREAM_WINDOW_BYTES, ErrorCode
from picker.extproc.http2.sender import Sender

log = logging.getLogger("picker.grpc")
_PREFIX = struct.Struct(">BI")  # of a message: whether it is compressed, and its length
_PREFIX_BYTES = _PREFIX.size
_FRAME_AND_PREFIX = struct.Struct(">IBIBI")
_LOW_WINDOW_BYTES = STREAM_WINDOW_BYTES // 2
_RESPONSE_HEADERS = frames.header_block({":status": "200", "content-type": "application/grpc"})
_OK_TRAILERS = frames.header_block({"grpc-status": "0"})


@dataclass(slots=True)
class Service:
    """What all the streams of a process share."""

    methods: Methods
    buffers: Buffers
    max_message_bytes: int
    open_streams: int = 0


class Stream:
    """The peer's window is refilled only while we have nothing unsent for it. So a peer that stops reading
    this stream can soon send no more on it, and other streams are not affected.

    The handler is closed exactly once: when it finishes the call, or when the stream is reset.
    """

    def __init__(
        self,
        stream_id: int,
        service: Service,
        sender: Sender,
        window_bytes: int,
        forget: Callable[[int], object],
    ) -> None:
        self.send_window_bytes = window_bytes
        self.input_ended = False
        self.used = False  # whether a whole message has come
        self._id, self._service, self._sender, self._forget = stream_id, service, sender, forget
        self._handler: Handler | None = None
        self._receive_window_bytes = STREAM_WINDOW_BYTES
        self._partial = bytearray()  # the start of a message
        self._awaited_bytes = 0  # the whole length of that message, once its prefix has been checked
        self._unsent = bytearray()
        self._headers_sent = False
        self._trailers: bytes | None = None  # set when the handler finishes, and sent after `_unsent`

    # From the peer

    def open(self, path: str) -> None:
        self._service.open_streams += 1
        if method := self._service.methods.get(path):
            self._handler = method(self)
        else:
            self._end(Status.UNIMPLEMENTED, "no such method")

    def receive(self, data: bytes, frame_bytes: int) -> None:
        """One DATA frame. `frame_bytes` includes its padding."""
        self._receive_window_bytes -= frame_bytes
        if self.input_ended:
            return self.reset(ErrorCode.STREAM_CLOSED)
        if self._receive_window_bytes < 0:
            return self.reset(ErrorCode.FLOW_CONTROL_ERROR)
        if self._handler is None:
            return None
        size = len(data) - _PREFIX_BYTES
        try:
            # Nearly every frame is exactly one message.
            is_whole = not self._partial and size >= 0 and _PREFIX.unpack_from(data) == (0, size)
            if is_whole and size <= self._service.max_message_bytes:
                self.used = True
                self._handler.receive(data[_PREFIX_BYTES:])
            else:
                self._assemble(data)
        except Exception:
            self._handler_failed()
        if self._receive_window_bytes < _LOW_WINDOW_BYTES:
            self._refill_window()
        return None

    def end_input(self) -> None:
        if self.input_ended:
            return self.reset(ErrorCode.STREAM_CLOSED)
        self.input_ended = True
        if self._partial:
            return self.finish(Status.INTERNAL, "the stream ended inside a message")
        try:
            if self._handler:
                self._handler.end_of_input()
        except Exception:
            self._handler_failed()
        return None

    def grow_window(self, more_bytes: int) -> None:
        self.send_window_bytes += more_bytes
        if self.send_window_bytes > frames.MAX_31_BITS:
            self.reset(ErrorCode.FLOW_CONTROL_ERROR)
        elif self._unsent:
            self._sender.wait_for_turn(self._id, self._send_frame)

    def reset(self, code: ErrorCode) -> None:
        self._sender.write(frames.reset(self._id, code))
        self.close()

    def close(self) -> None:
        if self._forget(self._id):
            self._service.open_streams -= 1
            self._service.buffers.used_bytes -= len(self._unsent)
            self._unsent.clear()
            self._sender.cancel_turn(self._id)
            self._close_handler()

    # From the handler

    def send(self, message: bytes) -> None:
        if self._handler is None:
            return
        if not self._headers_sent:
            self._send_headers()
        sender, size = self._sender, len(message) + _PREFIX_BYTES
        fits = size <= self.send_window_bytes and size <= sender.window_bytes and size <= MAX_FRAME_BYTES
        if fits and not self._unsent and not sender.socket_full:
            self.send_window_bytes -= size
            sender.window_bytes -= size
            sender.write(_FRAME_AND_PREFIX.pack(size << 8, 0, self._id, 0, len(message)) + message)
            return
        self._unsent += _PREFIX.pack(0, len(message))
        self._unsent += message
        self._service.buffers.used_bytes += size
        sender.wait_for_turn(self._id, self._send_frame)

    def finish(self, status: Status = Status.OK, detail: str = "") -> None:
        if self._handler:
            self._close_handler()
            self._end(status, detail)

    # Receiving

    def _assemble(self, data: bytes) -> None:
        self._partial += data
        while self._handler and len(self._partial) >= max(self._awaited_bytes, _PREFIX_BYTES):
            if not self._awaited_bytes:
                self._check_prefix(self._handler)
                continue
            whole, end = self._partial, self._awaited_bytes
            self._partial, self._awaited_bytes, self.used = whole[end:], 0, True
            self._handler.receive(memoryview(whole)[_PREFIX_BYTES:end])

    def _check_prefix(self, handler: Handler) -> None:
        compressed, size = _PREFIX.unpack_from(self._partial)
        self._awaited_bytes = _PREFIX_BYTES + size
        if compressed:
            self.finish(Status.UNIMPLEMENTED, "compressed messages need --transport grpcio")
        elif size > _LOW_WINDOW_BYTES:
            handler.expect(size)
        if size > (limit := self._service.max_message_bytes):
            self.finish(
                Status.RESOURCE_EXHAUSTED, f"a message is over {limit} bytes (--grpc-max-recv-msg-size)"
            )

    def _refill_window(self) -> None:
        if self._receive_window_bytes < _LOW_WINDOW_BYTES and self._handler and not self._unsent:
            self._sender.write(
                frames.window_update(self._id, STREAM_WINDOW_BYTES - self._receive_window_bytes)
            )
            self._receive_window_bytes = STREAM_WINDOW_BYTES

    def _handler_failed(self) -> None:
        log.exception("a gRPC call failed")
        self.finish(Status.INTERNAL, "see the picker's log")

    def _close_handler(self) -> None:
        handler, self._handler = self._handler, None
        self._partial.clear()
        try:
            if handler:
                handler.close()
        except Exception:
            log.exception("closing a gRPC call failed")

    # Sending

    def _send_headers(self) -> None:
        self._headers_sent = True
        self._sender.write(frames.frame(frames.HEADERS, frames.END_HEADERS, self._id, _RESPONSE_HEADERS))

    def _send_frame(self) -> None:
        """Our turn has come. If our own window is shut, `grow_window` asks for the next turn."""
        sender = self._sender
        size = min(len(self._unsent), self.send_window_bytes, sender.window_bytes, MAX_FRAME_BYTES)
        if size <= 0:
            return
        self.send_window_bytes -= size
        sender.window_bytes -= size
        self._service.buffers.used_bytes -= size
        sender.write(frames.frame(frames.DATA, 0, self._id, self._unsent[:size]))
        del self._unsent[:size]
        if self._unsent:
            sender.wait_for_turn(self._id, self._send_frame)
        elif self._trailers:
            self._send_trailers(self._trailers)
        else:
            self._refill_window()

    def _end(self, status: Status, detail: str) -> None:
        if not self._headers_sent:
            self._send_headers()
        self._trailers = _OK_TRAILERS
        if status is not Status.OK:
            message = quote(detail, safe=" ()'")
            self._trailers = frames.header_block({"grpc-status": str(status.value), "grpc-message": message})
        if not self._unsent:
            self._send_trailers(self._trailers)

    def _send_trailers(self, block: bytes) -> None:
        flags = frames.END_HEADERS | frames.END_STREAM
        self._sender.write(frames.frame(frames.HEADERS, flags, self._id, block))
        if self.input_ended:
            self.close()
        else:
            self.reset(ErrorCode.NO_ERROR)  # which tells the peer that it need send no more

"""HTTP/2's frames and error codes, and the limits that we hold a peer to."""

import struct
from enum import IntEnum

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEADER = struct.Struct(">IBI")  # the length above an 8-bit type; the flags; the stream id
SETTING = struct.Struct(">HI")

# These are plain integers, because an enum member is too slow to look up for every frame.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE = range(9)
CONTINUATION = 9
END_STREAM = ACK = 0x1
END_HEADERS, PADDED, HAS_PRIORITY = 0x4, 0x8, 0x20

MAX_31_BITS = 2**31 - 1  # the largest stream id, and the largest window
DEFAULT_WINDOW_BYTES = 65_535
MAX_FRAME_BYTES = 16_384  # the protocol's default, which we keep in both directions

MAX_STREAMS = 10_000  # on one connection
MAX_PROCESS_STREAMS = 100_000
MAX_HEADER_BYTES = 16_384  # of the gRPC call, packed or unpacked; a client's headers come inside messages
MAX_CONTINUATIONS = 16
# Frames that cost us work and carry no message: pings, settings, resets of unused streams and the like.
MAX_IDLE_FRAMES_PER_S = 1000
STREAM_WINDOW_BYTES = 256 << 10  # also about the most that we hold for a stream whose reader has stalled
# Envoy spends a scarce connection window on its oldest streams, so uploads would starve a new request.
CONNECTION_WINDOW_BYTES = 1 << 30
MAX_SOCKET_BACKLOG_BYTES = 16 << 20
HANDSHAKE_TIMEOUT_S = 10
# The streams of a gateway that vanished with its node would otherwise hold their reservations for hours.
KEEPALIVE_AFTER_S, KEEPALIVE_TIMEOUT_S = 60, 20


class Setting(IntEnum):
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class ErrorCode(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class PeerError(Exception):
    """The peer broke the protocol or a limit, and its connection ends."""

    def __init__(self, message: str, kind: ErrorCode = ErrorCode.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.kind = kind


def frame(kind: int, flags: int, stream_id: int, payload: bytes | bytearray = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def window_update(stream_id: int, more_bytes: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, more_bytes.to_bytes(4))


def reset(stream_id: int, code: ErrorCode) -> bytes:
    return frame(RST_STREAM, 0, stream_id, code.to_bytes(4))


def go_away(last_stream_id: int, code: ErrorCode = ErrorCode.NO_ERROR, reason: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + code.to_bytes(4) + reason.encode())


def header_block(headers: dict[str, str]) -> bytes:
    """The block uses no dynamic table, so it can be sent on any connection, at any time."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode(headers.items(), huffman=False)


def without_padding(flags: int, payload: bytes) -> bytes:
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise PeerError("a frame has more padding than payload")
    return payload[1 : len(payload) - payload[0]]


OUR_SETTINGS = frame(
    SETTINGS,
    0,
    0,
    SETTING.pack(Setting.MAX_CONCURRENT_STREAMS, MAX_STREAMS)
    + SETTING.pack(Setting.INITIAL_WINDOW_SIZE, STREAM_WINDOW_BYTES)
    + SETTING.pack(Setting.MAX_HEADER_LIST_SIZE, MAX_HEADER_BYTES),
) + window_update(0, CONNECTION_WINDOW_BYTES - DEFAULT_WINDOW_BYTES)

"""Frames in and frames out: the protocol's rules, our limits, and any split of the byte stream."""

import itertools

import hpack
import pytest
from hyperframe.frame import GoAwayFrame, PingFrame, RstStreamFrame, WindowUpdateFrame
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.extproc.http2 import frames
from picker.extproc.http2.frames import ErrorCode, frame
from tests.support.http2 import (
    OPENING,
    Server,
    busy_session,
    call_headers,
    framed,
    grpc_status,
    open_call,
    parse_frames,
)

PING = frame(frames.PING, 0, 0, b"12345678")
BLOCK = frames.header_block(dict(call_headers()))


def data(stream_id, message, flags=0):
    return frame(frames.DATA, flags, stream_id, framed(message))


def setting(name, value):
    return frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(name, value))


def of_type(kind, written):
    return [each for each in parse_frames(written) if isinstance(each, kind)]


def outcome(*reads):
    server = Server()
    written = server.feed(*reads)
    server.hang_up()
    return written, [call.messages for call in server.calls], server.ending


SESSION = busy_session()


def test_a_session_split_at_every_point_gives_the_same_bytes():
    whole = outcome(SESSION)
    assert whole[1:] == ([[b"one", b"", b"two", b"last"], [b"other"], [b"finish"]], None)
    for point in range(len(SESSION)):
        assert outcome(SESSION[:point], SESSION[point:]) == whole, point
    assert outcome(*(bytes([byte]) for byte in SESSION)) == whole


def test_a_whole_read_is_answered_in_one_write():
    server = Server()
    server.feed(OPENING, *(open_call(n) for n in range(1, 200, 2)))
    server.connection.data_received(b"".join(data(n, b"token") for n in range(1, 200, 2)))
    assert len(server.writes) == 1 and server.writes[0].count(b"token") == 100


def test_uploads_leave_a_new_stream_room_and_have_one_window_each_ahead_of_it():
    server, uploads = Server(), range(1, 200, 2)
    pieces = [b"\0" + (1 << 20).to_bytes(4), *[bytes(frames.MAX_FRAME_BYTES)] * 12]
    sent = [frame(frames.DATA, 0, n, piece) for piece in pieces for n in uploads]
    windows = dict.fromkeys(uploads, frames.STREAM_WINDOW_BYTES - sum(map(len, pieces)))
    windows[0] = frames.DEFAULT_WINDOW_BYTES - len(uploads) * sum(map(len, pieces))
    for update in of_type(WindowUpdateFrame, server.feed(OPENING, *map(open_call, uploads), *sent)):
        windows[update.stream_id] += update.window_increment
    assert windows.pop(0) > sum(windows.values())
    assert all(
        frames.STREAM_WINDOW_BYTES // 2 <= each <= frames.STREAM_WINDOW_BYTES for each in windows.values()
    )


payloads = st.one_of(
    st.sampled_from([BLOCK, b"", bytes(4), b"\0\0\0\1", b"\x7f\xff\xff\xff", bytes(8), b"\0\4\0\0\0\3"]),
    st.sampled_from([b"a", b"finish", b"raise"]).map(framed),
    st.binary(max_size=12),
)
any_frames = st.one_of(
    st.builds(frame, st.integers(0, 10), st.sampled_from([0, 1, 4, 5, 8, 0x2D]), st.integers(0, 7), payloads),
    st.builds(frame, st.just(frames.DATA), st.integers(0, 1), st.sampled_from([1, 3]), payloads),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(any_frames, max_size=8), st.lists(st.integers(0, 500), max_size=6))
def test_any_frames_split_anywhere_never_raise_or_leak(sent, cuts):
    stream = OPENING + open_call(1) + open_call(3) + b"".join(sent)
    reads = [stream[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    written, *rest = outcome(*reads)
    assert parse_frames(written) and rest == list(outcome(stream)[1:])


def many(make):
    return b"".join(make(n) for n in range(3, 2 * frames.MAX_IDLE_FRAMES_PER_S + 9, 2))


def bomb():
    encoder = hpack.Encoder()
    encoder.header_table_size = 4095
    return encoder.encode([("a", "b" * 4000)] * 5, huffman=False)


CALM, SIZE, FLOW = ErrorCode.ENHANCE_YOUR_CALM, ErrorCode.FRAME_SIZE_ERROR, ErrorCode.FLOW_CONTROL_ERROR
BROKEN = ErrorCode.PROTOCOL_ERROR
UNFINISHED = frame(frames.HEADERS, 0, 3, BLOCK)
FAULTS = {
    "a flood of pings": (many(lambda n: PING), CALM),
    "a flood of settings": (many(lambda n: frame(frames.SETTINGS, 0, 0)), CALM),
    "a flood of resets": (many(lambda n: open_call(n) + frames.reset(n, BROKEN)), CALM),
    "a flood of empty frames": (many(lambda n: frame(frames.DATA, 0, 1)), CALM),
    "a flood of priorities": (many(lambda n: frame(frames.PRIORITY, 0, n, bytes(5))), CALM),
    "a flood of unknown methods": (many(lambda n: open_call(n, "/Other")), CALM),
    "a flood of provoked resets": (many(lambda n: open_call(n) + frames.window_update(n, 2**31 - 1)), CALM),
    "a flood of continuations": (UNFINISHED + frame(frames.CONTINUATION, 0, 3) * 17, CALM),
    "long headers": (UNFINISHED + frame(frames.CONTINUATION, 0, 3, bytes(16_384)), CALM),
    "headers that unpack to too much": (frame(frames.HEADERS, 4, 3, bomb()), CALM),
    "broken HPACK": (frame(frames.HEADERS, 4, 3, b"\xff\xff\xff"), ErrorCode.COMPRESSION_ERROR),
    "a long frame": (frame(frames.DATA, 0, 1, bytes(16_385))[:9], SIZE),
    "a short ping": (frame(frames.PING, 0, 0, b"1"), SIZE),
    "ragged settings": (frame(frames.SETTINGS, 0, 0, bytes(5)), SIZE),
    "a huge first window": (setting(frames.Setting.INITIAL_WINDOW_SIZE, 2**31), FLOW),
    "a window that overflows": (frames.window_update(0, 2**31 - 1), FLOW),
    "a tiny frame size": (setting(frames.Setting.MAX_FRAME_SIZE, 1), BROKEN),
    "an empty window update": (frames.window_update(0, 0), BROKEN),
    "data inside headers": (UNFINISHED + data(1, b"a"), BROKEN),
    "a lone continuation": (frame(frames.CONTINUATION, 4, 1), BROKEN),
    "data on an idle stream": (data(9, b"a"), BROKEN),
    "data on stream 0": (data(0, b"a"), BROKEN),
    "a ping on a stream": (frame(frames.PING, 0, 1, bytes(8)), BROKEN),
    "an even stream": (open_call(4), BROKEN),
    "a push": (frame(frames.PUSH_PROMISE, 4, 1, bytes(4)), BROKEN),
    "too much padding": (frame(frames.DATA, frames.PADDED, 1, b"\x09a"), BROKEN),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_connection_and_says_why(fault):
    sent, code = FAULTS[fault]
    written, _, ending = outcome(OPENING, open_call(1), sent)
    (goodbye,) = of_type(GoAwayFrame, written)
    assert (ending, goodbye.error_code) == ("closed", code) and goodbye.additional_data


@pytest.mark.parametrize("opening", [b"GET / HTTP/1.1\r\n", b"\x16\x03\x01", frames.PREFACE + PING])
def test_another_protocol_is_turned_away(opening):
    assert outcome(opening)[2] == "closed"


def test_a_busy_gateways_resets_and_pings_are_no_flood():
    request = lambda n: open_call(n) + data(n, b"a") + PING + frames.reset(n, BROKEN)  # noqa: E731
    assert outcome(OPENING, many(request))[2] is None
    server = Server()
    server.feed(OPENING)
    for _ in range(3):
        server.feed(PING * (frames.MAX_IDLE_FRAMES_PER_S - 1))
        server.connection.tick()
    assert server.ending is None


@pytest.mark.parametrize("limit", ["MAX_STREAMS", "MAX_PROCESS_STREAMS"])
def test_a_stream_over_the_limit_is_refused_and_the_others_go_on(monkeypatch, limit):
    monkeypatch.setattr(frames, limit, 2)
    sent = [open_call(1), open_call(3), open_call(5), data(5, b"lost"), data(1, b"a", 1), open_call(7)]
    written, messages, ending = outcome(OPENING, *sent)
    (refusal,) = of_type(RstStreamFrame, written)
    assert (refusal.stream_id, refusal.error_code) == (5, ErrorCode.REFUSED_STREAM)
    assert (messages, ending) == ([[b"a"], [], []], None)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (open_call(3, "/Other"), "12"),
        (frame(frames.DATA, 0, 1, b"\1\0\0\0\1z"), "12"),
        (frame(frames.DATA, 0, 1, b"\0\xff\xff\xff\xff"), "8"),
        (frame(frames.DATA, 1, 1, b"\0\0\0\0\2a"), "13"),
        (data(1, b"raise"), "13"),
        (frame(frames.HEADERS, 5, 1, b""), "0"),
    ],
    ids=["unknown-method", "compressed", "too-large", "cut-short", "handler-raises", "ended-by-trailers"],
)
def test_a_call_ends_with_its_status_and_spares_the_connection(sent, status):
    written, _, ending = outcome(OPENING, open_call(1), sent)
    assert (grpc_status(written), ending) == (status, None)


def test_a_repeated_header_block_is_read_again_once_the_table_has_changed():
    encoder = hpack.Encoder()
    first, indexed = encoder.encode(call_headers()), encoder.encode(call_headers())
    blocks = [first, indexed, indexed, encoder.encode(call_headers("/Other")), indexed]
    sent = [frame(frames.HEADERS, 4, 2 * n + 1, block) for n, block in enumerate(blocks)]
    assert len(outcome(OPENING, *sent)[1]) == 3


def test_a_drain_serves_the_streams_that_were_on_their_way():
    server = Server()
    server.feed(OPENING, open_call(1))
    server.connection.go_away()
    warning, ping = parse_frames(server.feed())
    assert warning.last_stream_id == 2**31 - 1
    answer = frame(frames.PING, frames.ACK, 0, ping.opaque_data)
    final, refusal = parse_frames(server.feed(open_call(3), answer, open_call(5)))
    assert (final.last_stream_id, final.error_code, refusal.stream_id) == (3, 0, 5)
    assert b"late" in server.feed(data(1, b"a", 1), data(3, b"late"))
    server.connection.tick()
    assert server.ending is None
    server.feed(data(3, b"finish"))
    server.connection.tick()
    assert server.ending == "closed"


def test_a_silent_peer_is_pinged_and_then_dropped():
    server = Server()

    def wait(seconds):
        for _ in range(seconds):
            server.connection.tick()
        return server.feed()

    server.feed(OPENING, open_call(1))
    (ping,) = of_type(PingFrame, wait(frames.KEEPALIVE_AFTER_S))
    server.feed(frame(frames.PING, frames.ACK, 0, ping.opaque_data))
    wait(frames.KEEPALIVE_AFTER_S + frames.KEEPALIVE_TIMEOUT_S - 1)
    assert server.ending is None
    wait(1)
    assert (server.ending, server.calls[0].closes) == ("aborted", 1)


def test_a_peer_that_never_finishes_its_opening_is_dropped():
    server = Server()
    for byte in frames.PREFACE[: frames.HANDSHAKE_TIMEOUT_S + 1]:
        server.feed(bytes([byte]))
        server.connection.tick()
    assert server.ending == "aborted"

"""An event's token ids, from msgpack to four bytes a token.

A prefill announces thousands of tokens, and making a Python integer of each would cost more than all else
that is done with the event. So a long array is read with numpy.
"""

from typing import Any

import msgspec
import numpy as np

from picker.index.keys import pack

_MIN_NUMPY_BYTES = 4096  # Below this, numpy's fixed cost is the larger.
_COUNT_BYTES = {0xDC: 2, 0xDD: 4}  # by an array's first byte
# A number is one byte below 0x80, or else one of these markers and then 1, 2 or 4 bytes.
_MAX_BARE, _UINT8, _UINT16, _UINT32 = 0x7F, 0xCC, 0xCD, 0xCE
_VALUE_MASKS = np.array([0, 0xFF, 0xFF, 0xFFFF, 0, 0xFFFFFFFF], np.uint32)  # by a number's whole length
_MAX_ROUNDS = 16
_decode = msgspec.msgpack.Decoder(list[Any] | None).decode


def unpack(raw: msgspec.Raw) -> bytes:
    """Raises if the value is neither nil nor an array of token ids."""
    if len(raw) >= _MIN_NUMPY_BYTES and (tokens := _unpack_unsigned(memoryview(raw))) is not None:
        return tokens
    ids = _decode(raw)
    if not ids:
        return b""
    # SGLang's speculative decoding announces bigrams.
    return pack([pair[0] for pair in ids] if isinstance(ids[0], list) else ids)


def _unpack_unsigned(raw: memoryview) -> bytes | None:
    """None unless this is an array of unsigned numbers of up to 32 bits."""
    if raw[0] not in _COUNT_BYTES:
        return None
    header_bytes = 1 + _COUNT_BYTES[raw[0]]
    data = np.frombuffer(raw, np.uint8, offset=header_bytes)
    starts = _starts(data)
    if starts is None:
        return None
    bounds = np.flatnonzero(starts)
    # Item n of this view is the four bytes that end at `data[n]`, so it overlaps its neighbours.
    words = np.ndarray(len(data), ">u4", raw, offset=header_bytes - 3, strides=(1,)).astype(np.uint32)
    values: np.ndarray = words.take(bounds[1:] - 1) & _VALUE_MASKS.take(bounds[1:] - bounds[:-1])
    return values.tobytes()


def _starts(data: np.ndarray) -> np.ndarray | None:
    """A flag for each byte that starts a number, and a last one for the array's end.

    A byte inside a number may look like a marker. So each round takes the markers that the last round did not
    find to be inside another number, until nothing changes. The sets of bytes are integers, a bit to a byte.
    """
    markers = [_bits(data == marker) for marker in (_UINT8, _UINT16, _UINT32)]
    inside = 0
    for _ in range(_MAX_ROUNDS):
        one, two, four = (each ^ (each & inside) for each in markers)
        before, inside = inside, (one | two | four) << 1 | (two | four) << 2 | four << 3 | four << 4
        if inside == before:
            break
    else:
        return None  # A token whose own bytes are markers has been repeated many times.
    if _bits(data > _MAX_BARE) & ~(inside | one | two | four):
        return None
    flags = np.frombuffer((~inside).to_bytes(len(data) // 8 + 2, "little", signed=True), np.uint8)
    return np.unpackbits(flags, count=len(data) + 1, bitorder="little").view(bool)


def _bits(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little"), "little")

from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.index.keys import pack
from picker.kv_events import token_ids

# Every byte of these is a marker of msgpack's, or is next to one.
MARKER_BYTES = st.lists(st.sampled_from(b"\x00\x7f\x80\xcc\xcd\xce\xcf\xdc"), min_size=1, max_size=4)
IDS = st.integers(0, 2**32 - 1) | MARKER_BYTES.map(int.from_bytes)
LONG = Random(0).choices(range(200_000), k=3000)


def unpack(value):
    return token_ids.unpack(msgspec.Raw(msgspec.msgpack.encode(value)))


@given(st.lists(IDS, max_size=40), st.lists(IDS, max_size=40))
@settings(deadline=None)
def test_a_long_array_keeps_every_id(head, tail):
    assert unpack(head + LONG + tail) == pack(head + LONG + tail)


@pytest.mark.parametrize("count", [3000, 70_000])
def test_ordinary_text_makes_no_python_integers(monkeypatch, count):
    monkeypatch.delattr(token_ids, "_decode")
    ids = Random(0).choices(range(200_000), k=count)
    assert unpack(ids) == pack(ids)


@pytest.mark.parametrize("token", [0, 0xCC, 0xCD, 0xCDCD, 0xCCCE, 0xCECECECE])
def test_one_token_repeated(token):
    assert unpack([token] * 5000) == pack([token] * 5000)


def test_nil_and_long_arrays_of_bigrams():
    assert unpack(None) == unpack([]) == b""
    assert unpack([[each, 1] for each in LONG]) == pack(LONG)


@pytest.mark.parametrize("odd", [-1, -200, 2**32, 1.5, "a", None, [1, 2]])
def test_a_long_array_with_anything_else_is_refused(odd):
    with pytest.raises((TypeError, OverflowError)):
        unpack([*LONG, odd, 7])

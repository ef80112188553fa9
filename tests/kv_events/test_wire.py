from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.index.events import Cleared, Removed, Stored, tier_of
from picker.index.keys import pack
from picker.kv_events.wire import BrokenFrameError, decode_batch


def decode(*events, rank=None):
    return decode_batch(msgspec.msgpack.encode([1.5, list(events), rank]))


def test_arrays_of_any_age_and_maps_decode_alike():
    fields = {"block_hashes": [7], "parent_block_hash": 3, "token_ids": [1, 2], "block_size": 2}
    batch = decode(
        ["BlockStored", *fields.values(), None],
        [
            "BlockStored",
            *fields.values(),
            None,
            "GPU",
            None,
            None,
            0,
            None,
            None,
            None,
            None,
            "new",
            "fields",
        ],
        {"type": "BlockStored", **fields, "added_later": {"a": 1}},
    )
    assert [(e.hashes, e.parent, e.tokens, e.tier) for e in batch.events] == [
        ([7], 3, pack([1, 2]), "gpu")
    ] * 3


def test_every_spelling_of_a_hash_is_one_number():
    unsigned = 0xF123456789ABCDEF
    spellings = [unsigned, unsigned - 2**64, bytes(24) + unsigned.to_bytes(8, "big")]
    assert len(set(decode(["BlockRemoved", spellings]).events[0].hashes)) == 1


def test_a_strange_event_costs_only_itself():
    batch = decode(
        ["BlockMoved", [1]], ["BlockStored", "no"], 7, ["BlockRemoved", [1]], {"type": "AllBlocksCleared"}
    )
    assert (batch.events, batch.skipped) == ([Removed([1]), Cleared()], 3)


def test_a_run_of_removals_is_one_event_and_keeps_its_place_and_copies():
    store = ["BlockStored", [1], None, [5], 1]
    gpu, cpu = ["BlockRemoved", [1], "GPU"], ["BlockRemoved", [2], "CPU"]
    events = decode(gpu, gpu, cpu, gpu, store, gpu).events
    assert events[:3] == [Removed([1, 1]), Removed([2], "cpu"), Removed([1])]
    assert isinstance(events[3], Stored) and events[4:] == [Removed([1])]


def test_sglang_pairs_and_salt():
    event = {"type": "BlockStored", "block_hashes": [-5], "token_ids": [[1, 2], [2, 3]], "block_size": 2}
    (decoded,) = decode({**event, "cache_salt": "s", "medium": "CPU_PINNED"}).events
    assert isinstance(decoded, Stored) and (decoded.tokens, decoded.salt, decoded.tier) == (
        pack([1, 2]),
        "s",
        "cpu",
    )


@pytest.mark.parametrize(
    ("tier", "media"),
    [
        ("gpu", [None, "GPU"]),
        ("cpu", ["CPU", "cpu", "CPU_PINNED"]),
        ("storage", ["STORAGE", "FS", "OBJ", "DISK", "EXTERNAL"]),
    ],
)
def test_media(tier, media):
    assert {tier_of(medium) for medium in media} == {tier}


@settings(derandomize=True, deadline=None)
@given(st.binary(max_size=60))
def test_any_payload_is_a_batch_or_a_broken_frame(payload):
    try:
        assert decode_batch(b"\x93\x01\x91" + payload + b"\xc0").rank is not None
    except BrokenFrameError as error:
        assert str(error)


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(
    "spell", [int, lambda h: h - (h >> 63 << 64), lambda h: h.to_bytes(8) * 4, lambda h: h.to_bytes(8)]
)
@pytest.mark.parametrize("odd", [{}, {"medium": "CPU"}, {"group_idx": 1}, {"block_hashes": [5]}])
def test_a_long_run_of_evictions_decodes_as_its_events_do_alone(as_array, spell, odd):
    random = Random(0)
    events = [
        {
            "type": "BlockRemoved",
            "block_hashes": [spell(random.getrandbits(64))],
            "medium": "GPU",
            "group_idx": 0,
        }
        for _ in range(300)
    ]
    events[200] |= odd
    events = [list(each.values()) for each in events] if as_array else events

    def blocks(batches):
        return [(h, e.tier, e.group) for batch in batches for e in batch.events for h in e.hashes]

    assert blocks([decode(*events)]) == blocks(map(decode, events))
    assert len(blocks([decode(*events)])) == 300

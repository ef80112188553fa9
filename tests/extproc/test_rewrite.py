import json

import pytest

from picker.extproc.rewrite import ReverseRewrite, with_model


def test_only_the_model_changes():
    assert (
        with_model(b'{"t":1.10, "model":"a","x":{"model":"a"}}', "b")
        == b'{"t":1.10,"model":"b","x":{"model":"a"}}'
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_of_any_depth_gets_the_model(encoding):
    for depth in (*range(900, 1101), 100_000):
        body = f'{{"model":"a","x":{"[" * depth}{"]" * depth}}}\n'
        rewritten = with_model(body.encode(encoding), "b").replace(b"[", b"", depth - 1)
        assert json.loads(rewritten.replace(b"]", b"", depth - 1)) == {"model": "b", "x": []}


def test_the_name_comes_back_however_the_reply_is_split():
    reply = (
        b'data: {"model":"big/v2","a":"big/v2"}\n\ndata: {"model": "big/v2"}{"model":"big/v20"}"model":"big'
    )
    expected = reply.replace(b'"model":"big/v2"', b'"model":"x\\\\1"').replace(
        b'"model": "big/v2"', b'"model": "x\\\\1"'
    )
    for size in range(1, len(reply) + 1):
        rewrite = ReverseRewrite("big/v2", "x\\1")
        starts = range(0, len(reply), size)
        assert b"".join(rewrite.feed(reply[n : n + size], n == starts[-1]) for n in starts) == expected


def test_a_whole_event_is_never_held_back():
    assert ReverseRewrite("a", "b").feed(b'data: {"model":"a"}\n\n', last=False) == b'data: {"model":"b"}\n\n'

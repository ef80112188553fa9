import base64
import io
import json
import pickle
import zipfile
from random import Random

import numpy as np
import pytest

from picker.prompt.embeds import EmbedsError, read_tensor
from tests.support.models import DATA

LINES = map(json.loads, (DATA / "recordings/0.32.0-prompt-embeds.jsonl").read_text().splitlines())
REAL = {
    line["label"]: line["body"]["prompt_embeds"] for line in LINES if "prompt_embeds" in line.get("body", {})
}
ARCHIVE = zipfile.ZipFile(io.BytesIO(base64.b64decode(REAL["first"])))
PICKLED, STORAGE = (
    ARCHIVE.read(n) for suffix in ("/data.pkl", "/data/0") for n in ARCHIVE.namelist() if n.endswith(suffix)
)


def archive(pickled=PICKLED, storage=STORAGE):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as out:
        out.writestr("a/data.pkl", pickled)
        out.writestr("a/data/0", storage)
    return base64.b64encode(buffer.getvalue()).decode()


def test_offsets_strides_and_a_batch_axis_give_the_same_rows():
    first = read_tensor(REAL["first"])
    assert first.shape == (65, 576) and np.array_equal(read_tensor(archive()), first)
    for label in ("view with an offset and a batch axis", "column-major"):
        assert np.array_equal(read_tensor(REAL[label]), first[:33])


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    with pytest.raises(EmbedsError):
        read_tensor(archive(pickle.dumps(Trap(), 2)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (lambda: archive(storage=STORAGE[:-2]), "does not fill"),
        (
            lambda: archive(
                PICKLED.replace(b"KAM@\x02", b"J\xff\xff\xff\x7fM@\x02").replace(
                    b"M@\x02K\x01", b"K\x00K\x00"
                )
            ),
            "does not fill",
        ),
        (lambda: archive(storage=bytes(65 << 20)), "over"),
        (lambda: base64.b64encode(PICKLED).decode(), "not a torch.save archive"),
        (lambda: "é!", "not a torch.save archive"),
    ],
    ids=["short", "zero-strides", "zip-bomb", "old-format", "not-base64"],
)
def test_sizes_are_bounded_first(payload, cause):
    with pytest.raises(EmbedsError, match=cause):
        read_tensor(payload())


def test_a_damaged_pickle_gives_a_bounded_tensor_or_an_error():
    random, outcomes = Random(0), set()
    for _ in range(300):
        damaged = bytearray(PICKLED)
        damaged[random.randrange(len(damaged))] = random.randrange(256)
        try:
            outcomes.add(read_tensor(archive(bytes(damaged))).size <= len(STORAGE))
        except EmbedsError:
            outcomes.add("error")
    assert outcomes == {True, "error"}

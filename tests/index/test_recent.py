from array import array

import pytest

from picker.index.events import Stored
from picker.index.keys import Prompt, chain, pack
from picker.index.recent import RecentPrompts
from picker.index.speculative import RoutedPrompt

IDS = list(range(4000))


@pytest.mark.parametrize(
    ("ids", "root", "extra_keys"),
    [
        (IDS, 0, None),
        (IDS, 7, None),
        ([*IDS[:3000], 9, *IDS[3001:]], 0, None),
        ([*IDS, *IDS[:64]], 0, None),
        (IDS, 0, [None, None, ["image"]]),
    ],
)
@pytest.mark.parametrize("position", [0, 10])
def test_an_event_borrows_a_prompts_keys_only_where_they_are_its_own(ids, root, extra_keys, position):
    recent, prompt = RecentPrompts(), Prompt(pack(IDS))
    prompt.keys(16)
    recent.add(RoutedPrompt(prompt, 16, 0, 0, credited=True), now=0)
    parent_key = [root, *chain(root, pack(ids), 16)][position]
    event = Stored([], None, pack(ids[16 * position :]), 16, extra_keys=extra_keys)
    expected = array("Q", chain(parent_key, event.tokens, 16, extra_keys))
    assert recent.keys_of(event, parent_key, position) == expected

"""Finding clients that break their own prefix: prompts that differ early and are alike afterwards.

Only the name of a field and an offset leave this module, never the text.
"""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

import msgspec

from picker.prompt import chat
from picker.prompt.body import Chat, Parsed

_HEAD_CHARACTERS = 12_000  # only the start of a prompt is kept and compared
_EARLY_CHARACTERS = 4000
_MIN_ALIKE_CHARACTERS = 400
_PROBES, _PROBE_CHARACTERS = 8, 96  # longer than a stock phrase, so that a match is no accident

_Fields = list[tuple[str, str]]


@dataclass(frozen=True)
class PrefixBreak:
    field: str
    offset: int  # in characters


class BreakFinder:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, _Fields, str]] = deque(maxlen=6)

    def observe(self, parsed: Parsed) -> PrefixBreak | None:
        """Call it with requests that missed the cache."""
        fields = _fields(parsed)
        text = "".join(value for _, value in fields)
        identity = hash((parsed.text("model"), parsed.text("cache_salt")))
        others = [each for each in reversed(self._recent) if each[0] == identity]
        self._recent.append((identity, fields, text))
        for _, other_fields, other_text in others:
            position = 0
            for (name, value), (_, other) in zip(fields, other_fields, strict=False):
                if value != other:
                    offset = _common_length(value, other)
                    if _wasted(text, position + offset, other_text) or (
                        name == "tools" and _reordered(value, other)
                    ):
                        return PrefixBreak(name, offset)
                    break
                position += len(value)
        return None


def _fields(parsed: Parsed) -> _Fields:
    first = parsed.inputs[0] if parsed.inputs else None
    if isinstance(first, str):
        return [("prompt", first[:_HEAD_CHARACTERS])]
    if not isinstance(first, Chat):
        return []
    tools = chat.tools(first.body)
    fields = [("tools", msgspec.json.encode(tools).decode()[:_HEAD_CHARACTERS] if tools else "")]
    # Other APIs keep the system prompt in a field of its own, which shifts the numbering.
    own = next((name for name in ("system", "instructions") if parsed.body.get(name)), None)
    shift = bool(own and first.body is not parsed.body)
    room = _HEAD_CHARACTERS
    for position, message in enumerate(chat.conversation(first.body["messages"][:8], wants_parts=False)):
        name = own if own and shift and not position else f"messages[{position - shift}].content"
        fields.append((name, message["content"][:room]))
        room -= len(fields[-1][1])
    return fields


def _common_length(one: str, other: str) -> int:
    return bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda n: one[:n] != other[:n])


def _wasted(text: str, split: int, other: str) -> bool:
    """Whether much of what follows the first difference is in the other prompt too."""
    rest = len(text) - split
    if split > _EARLY_CHARACTERS or rest < max(_MIN_ALIKE_CHARACTERS, split):
        return False
    step = (rest - _PROBE_CHARACTERS) // _PROBES
    starts = range(split + step, split + step * _PROBES + 1, step)
    return 2 * sum(other.find(text[s : s + _PROBE_CHARACTERS], split) >= 0 for s in starts) > _PROBES


def _reordered(one: str, other: str) -> bool:
    return len(one) == len(other) and sorted(one) == sorted(other)

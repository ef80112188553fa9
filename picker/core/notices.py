"""What preparing requests finds out along the way. Workers send these to the process that diagnoses."""

from dataclasses import dataclass

from picker.prompt.breaks import PrefixBreak


@dataclass(frozen=True)
class TokenCheck:
    """One prompt, tokenized both here and by a pod."""

    address: str
    kind: str  # text, chat or tools
    parted_at: int | None  # the first token that differs; None where they agree
    local_tokens: int
    engine_tokens: int


@dataclass(frozen=True)
class TokenizerNews:
    source: str  # local or engine
    problem: str | None


Notice = TokenCheck | TokenizerNews | PrefixBreak

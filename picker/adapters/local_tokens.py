"""The local tokenizer: loading it in the background, and checking it against the pods' own."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from picker.adapters import hub
from picker.adapters.engine_tokens import EngineTokens
from picker.adapters.pod_client import PodError
from picker.core.intake import PoolView
from picker.core.notices import Notice, TokenCheck, TokenizerNews
from picker.prompt.body import Chat
from picker.prompt.model import LocalModel
from picker.prompt.prepare import NotLocalError, Preparation

log = logging.getLogger("picker.tokens")
_FIRST_RETRY_S, _LONGEST_RETRY_S = 30.0, 900.0
_CHECK_EVERY_S = 0.2  # at most one call to one pod
_RECHECK_S, _RECHECK_MISMATCH_S, _SAMPLE_TTL_S = 10.0, 4.0, 30.0
_MAX_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class TokenizerOptions:
    """Only an operator or a pod names a tokenizer, never a client."""

    named: tuple[str, ...] = ()
    only_named: bool = False
    by_model: dict[str, str] = field(default_factory=dict)
    search_dir: str = ""
    chat_template: str | None = None
    download: bool = True
    hub_token: str = field(default="", repr=False)


class LocalTokens:
    def __init__(
        self,
        options: TokenizerOptions,
        engine: EngineTokens,
        view: Callable[[], PoolView],
        notify: Callable[[Notice], None],
    ) -> None:
        self._options, self._engine, self._view, self._notify = options, engine, view, notify
        self.model: LocalModel | None = None
        self._samples: dict[str, tuple[Preparation, float]] = {}  # the latest request of each kind
        self._checked_at: dict[tuple[str, str], float] = {}
        # Kind -> pod -> the request that it tokenized otherwise. Only agreeing on that one clears it.
        self._mismatches: dict[str, dict[str, Preparation]] = {}

    def trusted_for(self, preparation: Preparation) -> LocalModel | None:
        # The engine is never asked about media, so our tokens are still the best there are for that.
        distrusted = (
            self._mismatches and self._mismatches.get(_kind(preparation)) and not preparation.has_media
        )
        return None if distrusted else self.model

    def pods_to_ask(self, preparation: Preparation) -> list[str]:
        """Where pods disagree with each other, the larger camp's tokens serve more requests."""
        differing, addresses = self._mismatches.get(_kind(preparation), {}), self._view().addresses
        theirs = 2 * len(differing) >= len(addresses)
        return [address for address in addresses if (address in differing) == theirs] if differing else []

    def offer(self, preparation: Preparation) -> None:
        if self.model and preparation.body_bytes <= _MAX_SAMPLE_BYTES and not preparation.has_media:
            self._samples[_kind(preparation)] = (preparation, time.monotonic())

    async def load_forever(self) -> None:
        retry: dict[str, tuple[float, float]] = {}  # name -> when, and the wait before that
        while True:
            names = dict(self._candidates())
            # A pool that has moved on to another model needs that model's tokenizer.
            if self.model is None or (names and self._view().models and self.model.name not in names):
                retry = {name: retry.get(name, (0.0, _FIRST_RETRY_S / 2)) for name in names}
                for name in [name for name in names if retry[name][0] <= time.monotonic()]:
                    if await self._load(name, names[name]):
                        break
                    wait_s = min(retry[name][1] * 2, _LONGEST_RETRY_S)
                    retry[name] = (time.monotonic() + wait_s, wait_s)
            await asyncio.sleep(2.0 if self.model else 0.2)

    async def check_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            now, addresses = time.monotonic(), dict.fromkeys(self._view().addresses)
            self._samples = {kind: s for kind, s in self._samples.items() if now - s[1] < _SAMPLE_TTL_S}
            self._checked_at = {key: at for key, at in self._checked_at.items() if key[0] in addresses}
            due = {
                (a, kind): (sample, _RECHECK_S)
                for kind, (sample, _) in self._samples.items()
                for a in addresses
            }
            for kind, pods in self._mismatches.items():
                pods = self._mismatches[kind] = {a: sample for a, sample in pods.items() if a in addresses}
                due |= {(a, kind): (sample, _RECHECK_MISMATCH_S) for a, sample in pods.items()}
            times = {
                key: self._checked_at.get(key, -_RECHECK_S) + every_s for key, (_, every_s) in due.items()
            }
            if times and times[key := min(times, key=times.__getitem__)] <= now:
                self._checked_at[key] = now
                await self._check(*key, due[key][0])

    def _candidates(self) -> Iterator[tuple[str, bool]]:
        """Each name, and whether the hub may be asked for it."""
        options = self._options
        yield from ((name, hub.is_repo(name)) for name in options.named)
        for served, root in () if options.only_named else list(self._view().models.items())[:8]:
            if mapped := options.by_model.get(served):
                yield mapped, False
            if options.search_dir:
                yield str(Path(options.search_dir, served)), False
            # A bare name is a label of the operator's, such as `base`, more often than a repository.
            yield from ((name, "/" in name and hub.is_repo(name)) for name in (root, served))

    async def _load(self, name: str, on_hub: bool) -> bool:
        options = self._options
        try:
            files = await asyncio.to_thread(hub.read_local, name)
            if files is None and not (on_hub and options.download):
                raise hub.TokenizerError("is no folder with a tokenizer.json")
            files = files or await hub.download(name, options.hub_token)
            self.model = await asyncio.to_thread(LocalModel, name, files, options.chat_template)
        except Exception as error:  # the tokenizers library raises plain Exception
            log.log(
                logging.WARNING if name in options.named else logging.INFO, "tokenizer %s: %s", name, error
            )
            self._notify(TokenizerNews("local", f"{name}: {error}"))
            return False
        log.info("tokenizing locally with %s", name)
        self._notify(TokenizerNews("local", None))
        return True

    async def _check(self, address: str, kind: str, sample: Preparation) -> None:
        try:
            ours = await asyncio.to_thread(sample.local, self.model)
            requests = sample.engine_requests()
            if not requests or len(requests) > 4:
                return
            theirs = sample.from_engine(await self._engine.ask(address, requests, 2.0))
        except (NotLocalError, PodError):
            return
        if not ours.prompts or not theirs.prompts:
            return
        one, other = (
            np.frombuffer(b"".join(p.tokens for p in each.prompts), np.uint32) for each in (ours, theirs)
        )
        shared = min(len(one), len(other))
        differing = np.flatnonzero(one[:shared] != other[:shared])
        parted_at = int(differing[0]) if len(differing) else None if len(one) == len(other) else shared
        pods = self._mismatches.setdefault(kind, {})
        if parted_at is None:
            pods.pop(address, None)
        else:
            pods[address] = sample
        self._notify(TokenCheck(address, kind, parted_at, len(one), len(other)))


def _kind(preparation: Preparation) -> str:
    first = preparation.parsed.inputs[0] if preparation.parsed.inputs else None
    return "text" if not isinstance(first, Chat) else "tools" if first.body.get("tools") else "chat"

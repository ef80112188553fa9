"""Endpoints that keep failing. One that fails at once has no queue and no load, so it would win every pick.

A 5xx counts against an endpoint for everyone. A refusal may be the client's own doing, so it counts only for
that client's requests to that model and path: nobody can get a pod ejected for others with a wrong key.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from picker.api import Endpoint, Request

log = logging.getLogger("picker.pool")
EJECT_AFTER_FAILURES = 3
_FIRST_EJECTION_S, _LONGEST_EJECTION_S = 1.0, 10.0
_REFUSALS = (401, 403, 404, 429)
_MAX_CLIENTS = 1024


@dataclass(slots=True)
class _Record:
    failures: int = 0  # in a row
    ejection_s: float = 0.0  # 0 until it is ejected, and then until it answers well
    since: float = 0.0
    until: float = 0.0


_Records = dict[Endpoint, _Record]


class Ejections:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._for_all: _Records = {}
        self._by_client: dict[int, _Records] = {}

    def __contains__(self, endpoint: Endpoint) -> bool:
        return _on_probation(self._for_all, endpoint)

    def shunned(self, now: float, request: Request | None = None) -> set[Endpoint]:
        return {e for records in self._records(request) for e, each in records.items() if now < each.until}

    def sent_to(self, endpoint: Endpoint, request: Request, now: float) -> None:
        """The first request after an ejection is its probe, and the next must wait for the answer."""
        for records in self._records(request):
            if record := records.get(endpoint):
                record.until = now + record.ejection_s

    def answered(
        self, endpoints: Sequence[Endpoint], request: Request, status: int, sent_at: float, now: float
    ) -> None:
        """`endpoints` are all that had a part in the reply: a decode pod, and perhaps a prefill pod."""
        if status >= 500:
            for endpoint in self._blame(self._for_all, endpoints, sent_at, now):
                log.warning(
                    "%s is ejected after %d failures in a row", endpoint.address, EJECT_AFTER_FAILURES
                )
            return
        for endpoint in endpoints:
            if endpoint in self:
                log.info("%s answers again", endpoint.address)
            self._for_all.pop(endpoint, None)
        if status in _REFUSALS:
            records = self._by_client[_client(request)] = self._by_client.pop(_client(request), {})
            self._blame(records, endpoints, sent_at, now)
            if len(self._by_client) > _MAX_CLIENTS:
                del self._by_client[next(iter(self._by_client))]
        elif self._by_client and _client(request) in self._by_client:
            for endpoint in endpoints:
                self._by_client[_client(request)].pop(endpoint, None)

    def forget(self, endpoint: Endpoint) -> None:
        for records in (self._for_all, *self._by_client.values()):
            records.pop(endpoint, None)

    def _records(self, request: Request | None) -> Sequence[_Records]:
        own = self._by_client.get(_client(request)) if request and self._by_client else None
        return (self._for_all, own) if own else (self._for_all,)

    def _blame(
        self, records: _Records, endpoints: Sequence[Endpoint], sent_at: float, now: float
    ) -> list[Endpoint]:
        """Returns those that are newly ejected."""
        if suspects := [each for each in endpoints if _on_probation(records, each)]:
            # Of two that failed together, one is set free to be probed with another partner.
            if len(suspects) > 1:
                self._random.shuffle(suspects)
            record, *others = (records[each] for each in suspects)
            if sent_at > record.since:  # else it was under way before, and tells nothing new
                record.ejection_s = min(record.ejection_s * 2, _LONGEST_EJECTION_S)
                record.since, record.until = now, now + record.ejection_s
                for other in others:
                    other.until = now
            return []
        for endpoint in endpoints:
            record = records.setdefault(endpoint, _Record())
            record.failures += 1
            if record.failures >= EJECT_AFTER_FAILURES:
                record.ejection_s, record.since, record.until = (
                    _FIRST_EJECTION_S,
                    now,
                    now + _FIRST_EJECTION_S,
                )
        return [each for each in endpoints if _on_probation(records, each)]


def _on_probation(records: _Records, endpoint: Endpoint) -> bool:
    return endpoint in records and records[endpoint].ejection_s > 0


def _client(request: Request) -> int:
    header = request.headers.get
    return hash((request.target_model, request.path, header("authorization"), header("x-api-key")))

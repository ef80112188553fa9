"""Admission by free KV."""

from collections.abc import Sequence
from typing import Annotated

from picker.api import Endpoint, Gate, Meta, Need, Params, Request


class HeadroomParams(Params, frozen=True):
    min_free_percent: Annotated[float, Meta(ge=0, lt=100, description="0 turns the gate off.")] = 0.0


class KvHeadroomGate(Gate[HeadroomParams]):
    """A pod with less free KV than `minFreePercent` gets no new prefill, so that its decodes finish
    instead of being preempted. When no pod has room, requests wait in the picker."""

    needs = Need.TOKENS

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        # Stale metrics alone never stop the pool.
        if not self.params.min_free_percent or not any(e.fresh for e in endpoints):
            return endpoints
        return [e for e in endpoints if e.fresh and _free_percent(e) >= self.params.min_free_percent]


def _free_percent(endpoint: Endpoint) -> float:
    if endpoint.kv_capacity_tokens:
        return 100 * (1 - endpoint.kv_usage - endpoint.unscraped_tokens / endpoint.kv_capacity_tokens)
    # With no capacity to measure a reservation by, let each one show in a scrape before the next goes.
    return 0.0 if endpoint.unscraped_tokens else 100 * (1 - endpoint.kv_usage)

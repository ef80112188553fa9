"""Two published routing rules, written as a third party would write plugins: against `picker.api` alone."""

from collections.abc import Sequence

from picker.api import Endpoint, Need, Params, Request, Scorer


class ProductScorer(Scorer[Params]):
    """LMetric's rule: the tokens to prefill, queued and new, times the batch that the request would join."""

    needs = Need.EVENTS

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return _lowest_wins([_prefill_tokens(request, e) * (e.in_flight + 1) for e in endpoints])


class SumScorer(Scorer[Params]):
    """NVIDIA Dynamo's rule: the tokens to prefill, queued and new, plus those of the requests in flight."""

    needs = Need.EVENTS

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return _lowest_wins([_prefill_tokens(request, e) + e.in_flight_tokens for e in endpoints])


def _prefill_tokens(request: Request, endpoint: Endpoint) -> int:
    return endpoint.pending_tokens + request.prompt_tokens - request.match(endpoint).tokens


def _lowest_wins(costs: list[int]) -> list[float]:
    least = min(costs)
    return [(least + 1) / (cost + 1) for cost in costs]

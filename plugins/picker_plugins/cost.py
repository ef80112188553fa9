"""The default policy: send a request where it costs least, counted in tokens of work."""

from collections.abc import Sequence

from picker.api import Endpoint, Need, Params, Request, Scorer


class CostScorer(Scorer[Params]):
    """The cheapest endpoint scores 1, and the others its cost over theirs."""

    needs = Need.EVENTS

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        tokens = request.prompt_tokens + 1
        costs = [
            e.backlog_tokens
            + (tokens - m.weighted_tokens) * (4 + 0.05 * e.in_flight)
            + 0.01 * e.in_flight_tokens
            for e, m in zip(endpoints, request.matches(endpoints), strict=True)
        ]
        least = min(costs)
        return [least / cost for cost in costs]

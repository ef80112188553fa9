"""The highest rate at which a policy holds p90 time to first token under a limit."""

from math import inf, log, sqrt

from msgspec import structs

from benchmarks.routing.runner import Runner
from benchmarks.routing.scenarios import Scenario

LIMIT_S = 3.0
_PRECISION = 1.21  # the bracket is narrowed to this ratio, and the limit interpolated within it
_STEP = 1.2
_LOWEST_SPEEDUP, _HIGHEST_SPEEDUP = 0.05, 50.0


def highest_speedup(runner: Runner, policy: str, light: Scenario, heavy: Scenario, seed: int) -> float:
    """The search starts from the workload's two rows, whose results are known already."""

    def p90_s(speedup: float) -> float:
        result = runner.run(policy, structs.replace(light, speedup=speedup), seed)
        return inf if result.rejected or result.ttft_p90_s is None else result.ttft_p90_s

    holds, fails = light.speedup, heavy.speedup
    while p90_s(holds) > LIMIT_S:
        if holds < _LOWEST_SPEEDUP:
            return holds
        holds, fails = holds / 2, holds
    while p90_s(fails) <= LIMIT_S:
        if fails > _HIGHEST_SPEEDUP:
            return fails
        holds, fails = fails, fails * _STEP
    while fails / holds > _PRECISION:
        middle = sqrt(holds * fails)
        holds, fails = (middle, fails) if p90_s(middle) <= LIMIT_S else (holds, middle)
    share = log(LIMIT_S / p90_s(holds)) / log(p90_s(fails) / p90_s(holds))
    return float(holds * (fails / holds) ** share)

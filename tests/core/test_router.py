"""Admission, the queue, ejection, and failing plugins."""

import pytest

from picker.api import Filter, Params, Picker, Scorer
from picker.core.ticket import Route
from tests.support.rig import A, B, Rig, config_text, ids, request


def one_at_a_time(*plugins, **flow):
    """A pool with room for one request, which is taken."""
    flow = {"saturationDetector": {"pluginRef": "concurrency-detector"}, **flow}
    detector = ("concurrency-detector", {"maxConcurrency": 1})
    rig = Rig(config_text(detector, *plugins, featureGates=["flowControl"], flowControl=flow), [A])
    rig.router.objectives = {"high": 5, "batch": -1}
    return rig, rig.submit()


def served_order(rig, running, waiting):
    order = []
    for _ in waiting:
        rig.finish(running)
        (running,) = [each for each in waiting if isinstance(each.outcome, Route) and not each.released]
        order.append(waiting.index(running))
    return order


def dropped(ticket):
    return ticket.outcome.status, ticket.outcome.dropped_reason


def submit_with(rig, header, values):
    tickets = []
    for value in values:
        rig.time += 0.01
        tickets.append(rig.submit(headers={header: value}))
    return tickets


def test_higher_priorities_leave_first_and_equals_in_order():
    rig, running = one_at_a_time()
    waiting = submit_with(rig, "x-llm-d-inference-objective", ["batch", "unknown", "high", "", "high"])
    assert served_order(rig, running, waiting) == [2, 4, 1, 3, 0]


@pytest.mark.parametrize(
    ("policy", "order"),
    [("global-strict-fairness-policy", [0, 1, 2, 3, 4]), ("round-robin-fairness-policy", [0, 3, 1, 4, 2])],
)
@pytest.mark.parametrize("header", ["x-gateway-inference-fairness-id", "x-claude-code-session-id"])
def test_fairness(policy, order, header):
    rig, running = one_at_a_time(policy, "agent-identity", defaultPriorityBand={"fairnessPolicyRef": policy})
    assert served_order(rig, running, submit_with(rig, header, "aaabb")) == order


@pytest.mark.parametrize(
    "limit",
    [
        {"maxRequests": 2},
        {"maxBytes": "2k"},
        {"priorityBands": [{"priority": 0, "maxRequests": "2"}]},
        {"defaultPriorityBand": {"maxBytes": 2000}},
    ],
)
def test_a_full_queue_is_429_and_a_client_that_leaves_frees_its_place(limit):
    rig, _ = one_at_a_time(**limit)
    first, _, third = (rig.submit(body_bytes=1000) for _ in range(3))
    assert dropped(third) == (429, "rejected-saturated")
    rig.router.release(first)
    assert rig.submit(body_bytes=1000).outcome is None


def test_a_wait_expires():
    rig, _ = one_at_a_time(defaultRequestTTL="3s")
    ticket = rig.submit()
    rig.advance(2.9)
    assert ticket.outcome is None
    rig.advance(0.2)
    assert dropped(ticket) == (429, "rejected-ttl-expired")


def test_requests_wait_for_a_pool_that_scales_from_zero():
    flow = {"defaultRequestTTL": "1s", "noEndpointRequestTTL": "1m"}
    rig = Rig(config_text(featureGates=["flowControl"], flowControl=flow), [])
    early = rig.submit()
    rig.advance(40)
    late = [rig.submit() for _ in range(3)]
    rig.advance(21)
    assert dropped(early) == (503, "rejected-no-endpoints")
    rig.set_pool([A])
    assert [each.outcome is None for each in late] == [False, False, True]  # never all at once
    rig.advance(0.05)
    assert [each.outcome.destinations for each in late] == [[A]] * 3


def test_the_usage_limit_lowers_the_ceiling():
    limit = ("static-usage-limit-policy", {"threshold": 0.5})
    rig = Rig(config_text(limit, featureGates=["flowControl"]), [A])
    rig.scrape(A, kv_usage=0.4)
    ticket = rig.submit()
    assert ticket.outcome is None
    rig.scrape(A, kv_usage=0.39)
    assert ticket.outcome.destinations == [A]


@pytest.mark.parametrize("gates", [[], ["flowControl"]])
def test_stale_metrics_alone_never_stop_the_pool(gates):
    rig = Rig(
        config_text(
            "probabilistic-admitter", ("kv-headroom-gate", {"minFreePercent": 10}), featureGates=gates
        )
    )
    for member in rig.router.pool.members.values():
        rig.router.pool.scrape_failed(member, "down")
    assert all(isinstance(rig.submit(priority=-1).outcome, Route) for _ in range(50))


def test_without_flow_control_only_sheddable_requests_are_turned_away():
    rig = Rig()
    rig.scrape(A, waiting=10)
    assert dropped(rig.submit(priority=-1)) == (429, None) and isinstance(rig.submit().outcome, Route)
    rig.scrape(A, waiting=9)
    assert isinstance(rig.submit(priority=-1).outcome, Route)


def test_the_probabilistic_admitter_rejects_by_its_curve():
    rig = Rig(config_text("probabilistic-admitter"), [A])
    rig.scrape(A, kv_usage=0.2)  # 300 x 0.25 ** 5 = 29%
    assert 240 < sum(not isinstance(rig.submit(priority=-1).outcome, Route) for _ in range(1000)) < 350
    assert all(isinstance(rig.submit().outcome, Route) for _ in range(50))


def test_prefer_if_available_needs_a_cached_prefix():
    rig, headers = Rig(), {"prefer": "if-available"}
    assert rig.submit(ids(99), headers=headers).outcome.status == 412
    holder = rig.serve(ids(99))
    assert rig.submit(ids(99), headers=headers).outcome.destinations == [holder]


def test_release_is_safe_to_repeat_and_leaves_nothing():
    rig = Rig()
    ticket = rig.submit(ids(500), to=A, max_tokens=9)
    assert (rig.endpoint(A).in_flight, rig.endpoint(A).backlog_tokens) == (1, 500)
    for _ in range(2):
        rig.router.release(ticket)
        rig.router.first_token(ticket)
    assert {
        getattr(rig.endpoint(A), f)
        for f in ("in_flight", "backlog_tokens", "pending_tokens", "unscraped_tokens")
    } == {0}


def test_a_reservation_follows_the_gateway_to_its_fallback():
    rig = Rig()
    rig.router.responded(rig.submit(to=A), 200, served=B)
    assert (rig.endpoint(A).in_flight, rig.endpoint(B).in_flight) == (0, 1)


def test_an_ejected_pod_gets_one_probe_at_a_time_and_a_wholly_failing_pool_still_serves():
    rig = Rig()
    for _ in range(3):
        rig.serve(status=503, to=A)
    assert {rig.serve() for _ in range(20)} == {B}
    rig.advance(1.1)
    probes = [each for each in (rig.submit() for _ in range(20)) if each.outcome.destinations == [A]]
    assert len(probes) == 1
    for _ in range(3):
        rig.serve(status=500, to=B)
    assert isinstance(rig.submit().outcome, Route)
    rig.finish(probes[0])
    assert {rig.serve() for _ in range(20)} == {A}


def test_client_errors_eject_nobody():
    rig = Rig()
    for _ in range(20):
        rig.serve(status=400, to=A)
    assert {rig.serve() for _ in range(20)} == {A, B}


class Broken(Filter[Params], Scorer[Params], Picker[Params]):
    """Fails in the role that the request's id names."""

    def filter(self, request, endpoints):
        return 1 / 0 if request.id == "filter" else endpoints

    def score(self, request, endpoints):
        return {"short": [1.0], "text": ["a", "b"], "wild": [float("inf"), -3.0]}.get(request.id, [0.0, 1.0])

    def pick(self, endpoints, totals):
        return []


def test_plugin_failures_are_contained():
    rig = Rig(config_text("broken"), extra_types={"broken": Broken})
    assert rig.submit(id="filter").outcome.status == 500
    assert rig.serve() == B  # the best total stands in for the picker
    assert rig.scores("broken", request(id="wild")) == [1, 0]
    for name in ("short", "text"):
        ticket = rig.submit(id=name)
        assert isinstance(ticket.outcome, Route) and not ticket.decision.profiles["default"].scores

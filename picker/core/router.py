"""A request from admission to release. The service and the simulator drive this same object.

Everything here is synchronous. Nothing can come between a pick and its reservation, so a burst sees its
own picks.
"""

from collections.abc import Callable, Iterable
from random import Random

from picker.api import Decision, Endpoint, Request
from picker.core import errors
from picker.core.config.chain import Chain
from picker.core.config.loader import Config
from picker.core.config.settings import PreciseProducer
from picker.core.errors import NoRoomError, RejectedError, Rejection
from picker.core.feed import Feed
from picker.core.metrics_page import Metrics
from picker.core.pool import Member, Pool
from picker.core.queue import Queue
from picker.core.scheduler import Scheduler
from picker.core.selector import Selector
from picker.core.ticket import Ending, Observer, Route, Ticket
from picker.core.tracker import Lookup, Tracker

TICK_S = 0.05  # how often the driver is to call `tick`
_ROLE_LABEL = "llm-d.ai/role"


class Router:
    def __init__(self, config: Config, clock: Callable[[], float], random: Random) -> None:
        self.chain = Chain(config, clock, random)
        self.now = clock
        self.pool = Pool()
        self.tracker = Tracker(self.pool, self.chain.precise or PreciseProducer(), clock)
        self.feed = Feed(self.pool, self.tracker, clock)
        self.scheduler = Scheduler(self.chain)
        self.selector = Selector(self.chain, self.pool, self.tracker, self.scheduler)
        self.queue = Queue(self.chain)
        self.objectives: dict[str, int] = {}  # name -> priority
        self.observers: list[Observer] = []
        self._empty_at = float("-inf")

    # What the pool looks like

    def set_endpoints(self, endpoints: Iterable[Endpoint]) -> None:
        left = self.pool.update(endpoints)
        for member in left:
            self.tracker.forget(member.endpoint)
            self.scheduler.run_hooks("removed", member.endpoint)
        self.feed.pool_changed(left)
        for endpoint in self.pool.endpoints:
            self.tracker.follow(endpoint)
        self._dispatch()

    def scraped(self, member: Member, metrics: Metrics, started_at: float) -> None:
        known, member.engine_started_at = member.engine_started_at, metrics.started_at
        if known and metrics.started_at and metrics.started_at > known:
            # An idle engine is silent, so its events would show a restart only once it had served again.
            streams = self.feed.streams.get(member.endpoint, {})
            for stream in streams.values():
                if stream.timestamp < metrics.started_at:
                    self.feed.restarted(stream)
            if not streams:
                self.tracker.forget(member.endpoint)
        self.pool.scraped(member, metrics, started_at)
        self.tracker.follow(member.endpoint)
        self._dispatch()

    def tick(self) -> None:
        now = self.now()
        self.tracker.expire(now)
        self.feed.expire(now)
        self.selector.drain(now)
        self._expire_waiting(now)
        self._dispatch()

    # A request

    def submit(self, request: Request) -> Ticket:
        """The ticket has its outcome at once, or else waits and is woken. Always `release` it."""
        ticket = Ticket(request)
        self._receive(request)
        top = self.queue.top_priority()
        if (top is not None and top >= request.priority) or not self._try(ticket):
            try:
                queued = self.queue.add(ticket)
            except Exception as error:
                self._conclude(
                    ticket, self.scheduler.broken(self.chain.band(request.priority).ordering, error).rejection
                )
            else:
                ticket.waited, ticket.enqueue_s = queued, self.now() - request.arrived_at
                if not queued:
                    self._conclude(ticket, errors.saturated("the queue for this priority is full"))
        return ticket

    def refuse(self, request: Request, rejection: Rejection) -> None:
        """Account for a request that was turned away before it could be submitted."""
        self._receive(request)
        self._conclude(Ticket(request), rejection)

    def explain(self, request: Request) -> tuple[Decision, Rejection | None]:
        """What `submit` would decide now. Nothing is reserved."""
        self._receive(request)
        return self.selector.explain(request)

    def responded(self, ticket: Ticket, status: int, served: str | None = None) -> None:
        """The reply's headers. `served` is the endpoint that answered, where the gateway says."""
        if ticket.booking is None or ticket.released:
            return
        ticket.status, now = status, self.now()
        fell_back = served in self.pool.members and served != ticket.booking.member.endpoint.address
        if fell_back and ticket.decision and ticket.decision.port is None:
            self.pool.answered(ticket.booking.member, False, now)
            self.selector.unbook(ticket.booking, served=False)
            ticket.booking = self.selector.book(self.pool.members[served or ""], ticket.request, Lookup())
        self.pool.answered(ticket.booking.member, status < 500, now)
        if ticket.prefill_booking:  # the decode pod's sidecar answers only after the prefill
            self.selector.unbook(ticket.prefill_booking, served=status < 300)
            ticket.prefill_booking = None

    def first_token(self, ticket: Ticket) -> None:
        if ticket.booking and not ticket.released:
            ticket.booking.member.load.prefilled(ticket.booking.reservation, self.now())

    def release(self, ticket: Ticket, ending: Ending | None = None) -> None:
        """Completion, cancellation and error all end here. Safe to repeat."""
        if ticket.released:
            return
        ticket.released, ticket.wake, ending = True, None, ending or Ending()
        if ticket in self.queue:
            self.queue.remove(ticket, served=False)
            self._conclude(ticket, errors.CANCELLED)
        if ticket.prefill_booking:
            self.selector.unbook(ticket.prefill_booking, served=False)
        if ticket.booking:
            member, cached = ticket.booking.member, ending.usage.cached_tokens if ending.usage else None
            member.reports_cached_tokens |= cached is not None
            if cached is None and ending.usage and member.reports_cached_tokens:
                cached = 0  # vLLM 0.10 leaves the details out for a miss
            if not ticket.request.reads_cache or (ticket.decision and ticket.decision.prefill):
                cached = None
            served = ticket.status is not None and ticket.status < 300
            ticket.prediction_error_tokens = self.selector.unbook(ticket.booking, served, cached)
            for observer in self.observers:
                observer.finished(ticket, ending)
        self._dispatch()

    def reject_waiting(self, rejection: Rejection) -> None:
        for ticket in list(self.queue):
            self.queue.remove(ticket, served=False)
            self._conclude(ticket, rejection)

    def saturations(self) -> dict[str, float]:
        """By stage: a pool with separate prefill pods is as full as the fuller of the two."""
        stages: dict[str, list[Endpoint]] = {}
        for each in self.pool.endpoints:
            stages.setdefault(
                "prefill" if each.labels.get(_ROLE_LABEL) == "prefill" else "decode", []
            ).append(each)
        try:
            return {name: self.chain.detector.saturation(stage) for name, stage in stages.items()} or {
                "decode": 1.0
            }
        except Exception as error:
            self.scheduler.failed(self.chain.detector, error)
            return {"decode": 0.0}

    # Admission

    def _receive(self, request: Request) -> None:
        header = request.headers.get
        objective = header("x-llm-d-inference-objective") or header("x-gateway-inference-objective")
        request.priority = self.objectives.get(objective or "", request.priority)
        flow = header("x-llm-d-inference-fairness-id") or header("x-gateway-inference-fairness-id")
        request.fairness_id, request.arrived_at = flow or "", self.now()
        self.scheduler.run_hooks("received", request)
        request.fairness_id = request.fairness_id or "default-flow"

    def _try(self, ticket: Ticket) -> bool:
        """Give the ticket an outcome, unless it has to wait."""
        request = ticket.request
        try:
            if self.chain.config.flow_control:
                if request.subset != frozenset() and (not self.pool.endpoints or self._at_ceiling(request)):
                    return False
            elif request.priority < 0 and max(self.saturations().values()) >= 1:
                raise RejectedError(errors.SHED)
            outcome: Route | Rejection = self.selector.select(ticket)
        except NoRoomError:
            return False
        except RejectedError as error:
            outcome = error.rejection
        if ticket in self.queue:
            self.queue.remove(ticket, served=True)
        self._conclude(ticket, outcome)
        return True

    def _at_ceiling(self, request: Request) -> bool:
        try:
            return max(self.saturations().values()) >= self.chain.usage_limit.ceiling(request.priority)
        except Exception as error:
            raise self.scheduler.broken(self.chain.usage_limit, error) from None

    def _dispatch(self) -> None:
        # Scraped load lags behind what we release, so let go of few at a time: never a stampede.
        for _ in range(min(len(self.queue), max(len(self.pool.endpoints), 1))):
            try:
                ticket = self.queue.head()
            except Exception as error:
                ticket = next(iter(self.queue))
                self.scheduler.failed(self.chain.band(self.queue.top_priority() or 0).fairness, error)
            if not self._try(ticket):
                return

    def _expire_waiting(self, now: float) -> None:
        limits = self.chain.config.document.flow_control
        ttl_s, rejection = limits.default_request_ttl, errors.EXPIRED
        if not self.pool.endpoints:
            rejection = errors.NO_ENDPOINTS
            if limits.no_endpoint_request_ttl is not None:
                ttl_s = limits.no_endpoint_request_ttl
            self._empty_at = now
        elif limits.no_endpoint_request_ttl is not None and now - self._empty_at < ttl_s:
            return  # time spent waiting for a pool to scale from zero is not held against a request
        while ttl_s and self.queue and now - (oldest := next(iter(self.queue))).request.arrived_at >= ttl_s:
            self.queue.remove(oldest, served=False)
            self._conclude(oldest, rejection)

    def _conclude(self, ticket: Ticket, outcome: Route | Rejection) -> None:
        ticket.outcome = outcome
        ticket.queued_s = self.now() - ticket.request.arrived_at - ticket.scheduling_s
        for observer in self.observers:
            observer.decided(ticket)
        if ticket.wake:
            ticket.wake()

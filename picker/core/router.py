"""Admit, decide, reserve, release. The service and the simulator drive this same object.

Everything here is synchronous. Nothing can come between a pick and its reservation, so a burst sees its
own picks.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from random import Random
from typing import Any

from picker.api import NO_MATCH, Decision, Endpoint, Plugin, Request
from picker.core import errors
from picker.core.config.chain import Chain
from picker.core.config.loader import Config
from picker.core.config.settings import PreciseProducer
from picker.core.errors import NoRoomError, RejectedError, Rejection
from picker.core.feed import Feed
from picker.core.load import Reservation
from picker.core.metrics_page import Metrics
from picker.core.pool import Member, Pool, join_address
from picker.core.queue import Queue
from picker.core.scheduler import Scheduler
from picker.core.ticket import Booking, Ending, Observer, Route, Ticket
from picker.core.tracker import Lookup, Tracker

TICK_S = 0.05  # how often the driver is to call `tick`
RANK_HEADER = "x-data-parallel-rank"
_ROLE_LABEL = "llm-d.ai/role"
_TOKENS = attrgetter("tokens")


class Router:
    def __init__(self, config: Config, clock: Callable[[], float], random: Random) -> None:
        self.chain = Chain(config, clock, random)
        self.now = clock
        self.pool = Pool()
        self.tracker = Tracker(self.pool, self.chain.precise or PreciseProducer(), clock)
        self.feed = Feed(self.pool, self.tracker, clock)
        self.scheduler = Scheduler(self.chain)
        self.queue = Queue(self.chain)
        self.objectives: dict[str, int] = {}  # name -> priority
        self.observers: list[Observer] = []
        self.emit_scores = False
        self._hooks = {name: self.chain.hooks(name) for name in ("received", "routed", "removed")}
        self._prefilling: set[Member] = set()
        self._empty_at = float("-inf")

    # What the pool looks like

    def set_endpoints(self, endpoints: Iterable[Endpoint]) -> None:
        left = self.pool.update(endpoints)
        for member in left:
            self.tracker.forget(member.endpoint)
            self._run_hooks("removed", member.endpoint)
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
        for member in self._prefilling:
            member.load.drain(now)
        self._prefilling = {member for member in self._prefilling if member.load.prefilling}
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
        decision = Decision()
        self._look_up(request, self.pool.endpoints)
        try:
            self.scheduler.schedule(
                request, self._candidates(request), self.pool.ejected(self.now()), decision
            )
        except RejectedError as error:
            return decision, error.rejection
        except NoRoomError:
            return decision, errors.saturated("no endpoint has room: the request would wait")
        return decision, None

    def any_endpoint(self, subset: frozenset[str] | None) -> Route | Rejection:
        """For a request without a body, such as `GET /v1/models`: no plugin runs and nothing is reserved."""
        try:
            endpoints = self._candidates(Request(subset=subset))
        except RejectedError as error:
            return error.rejection
        ejected = self.pool.ejected(self.now())
        healthy = [each for each in endpoints if each not in ejected]
        return Route([self.chain.random.choice(healthy or endpoints).address])

    def responded(self, ticket: Ticket, status: int, served: str | None = None) -> None:
        """The reply's headers. `served` is the endpoint that answered, where the gateway says."""
        if ticket.booking is None or ticket.released:
            return
        ticket.status, now = status, self.now()
        fell_back = served in self.pool.members and served != ticket.booking.member.endpoint.address
        if fell_back and ticket.decision and ticket.decision.port is None:
            self.pool.answered(ticket.booking.member, False, now)
            self.unbook(ticket.booking, served=False)
            ticket.booking = self.book(self.pool.members[served or ""], ticket.request, Lookup())
        self.pool.answered(ticket.booking.member, status < 500, now)
        if ticket.prefill_booking:  # the decode pod's sidecar answers only after the prefill
            self.unbook(ticket.prefill_booking, served=status < 300)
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
            self.unbook(ticket.prefill_booking, served=False)
        if ticket.booking:
            member, cached = ticket.booking.member, ending.usage.cached_tokens if ending.usage else None
            member.reports_cached_tokens |= cached is not None
            if cached is None and ending.usage and member.reports_cached_tokens:
                cached = 0  # vLLM 0.10 leaves the details out for a miss
            if not ticket.request.reads_cache or (ticket.decision and ticket.decision.prefill):
                cached = None
            served = ticket.status is not None and ticket.status < 300
            ticket.prediction_error_tokens = self.unbook(ticket.booking, served, cached)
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

    # Reservations; other replicas' are booked through here as well

    def book(
        self, member: Member, request: Request, lookup: Lookup, rank: int | None = None, prefills: bool = True
    ) -> Booking:
        endpoint, now = member.endpoint, self.now()
        placement = self.tracker.place(member, lookup, rank)
        new_tokens = max(request.prompt_tokens - request.match(endpoint).tokens, 0) if prefills else 0
        claims = placement.claims if placement and placement.observable and prefills else ()
        reservation = Reservation(request.prompt_tokens, new_tokens, request.max_tokens or 0, claims, now)
        if (inflight := self.chain.inflight).add_estimated_output_tokens:
            limits = [request.max_tokens, inflight.max_estimated_output_tokens]
            reservation.held_tokens = min(
                [int(request.prompt_tokens * inflight.output_ratio), *filter(None, limits)]
            )
        member.load.reserve(reservation)
        self._prefilling.add(member)
        return Booking(member, reservation, placement)

    def unbook(self, booking: Booking, served: bool, cached_tokens: int | None = None) -> int | None:
        booking.member.load.release(booking.reservation, self.now())
        return self.tracker.release(booking.placement, served, cached_tokens) if booking.placement else None

    # Admission

    def _receive(self, request: Request) -> None:
        header = request.headers.get
        objective = header("x-llm-d-inference-objective") or header("x-gateway-inference-objective")
        request.priority = self.objectives.get(objective or "", request.priority)
        flow = header("x-llm-d-inference-fairness-id") or header("x-gateway-inference-fairness-id")
        request.fairness_id, request.arrived_at = flow or "", self.now()
        self._run_hooks("received", request)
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
            outcome: Route | Rejection = self._decide(ticket)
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

    # The decision

    def _candidates(self, request: Request) -> Sequence[Endpoint]:
        endpoints, subset = self.pool.endpoints, request.subset
        if subset is not None:
            endpoints = [each for each in endpoints if each.address in subset or each.host in subset]
        if not endpoints:
            raise RejectedError(errors.NO_ENDPOINTS)
        return endpoints

    def _look_up(self, request: Request, endpoints: Sequence[Endpoint]) -> Lookup:
        lookup = Lookup()
        if request.prompts and self.chain.precise:
            lookup = self.tracker.lookup(request)
            request.prefixes = dict.fromkeys(["", *self.chain.precise_names], lookup.matches)
        for position, producer in enumerate(self.chain.producers if request.prompts else ()):
            try:
                request.prefixes[producer.name] = producer.match(request, endpoints)
                if position == 0 and not self.chain.precise:
                    request.prefixes[""] = request.prefixes[producer.name]
            except Exception as error:
                self.scheduler.failed(producer, error)
        return lookup

    def _decide(self, ticket: Ticket) -> Route:
        request, started = ticket.request, self.now()
        endpoints = self._candidates(request)
        for admitter in self.chain.admitters:
            try:
                admitted = admitter.admit(request, endpoints)
            except Exception as error:
                self.scheduler.failed(admitter, error)
                continue
            if not admitted:
                raise RejectedError(errors.internal(f"{admitter.name} did not admit this request"))
        lookup = self._look_up(request, endpoints)
        ticket.lookup_s = self.now() - started
        ticket.best_match = max(request.prefixes.get("", {}).values(), key=_TOKENS, default=NO_MATCH)
        decision = ticket.decision = Decision()
        ticket.timings = self.scheduler.schedule(request, endpoints, self.pool.ejected(started), decision)
        winner = decision.picked[0]
        if "if-available" in request.headers.get("prefer", "") and not request.match(winner).tokens:
            raise RejectedError(errors.NOT_CACHED)

        member, rank = self.pool.members[winner.address], self._rank(request, winner)
        if rank is not None and RANK_HEADER not in request.headers:
            decision.request_headers[RANK_HEADER] = str(rank)
        ticket.booking = self.book(member, request, lookup, rank, prefills=decision.prefill is None)
        self.pool.sent_to(member, started)
        if decision.prefill and decision.prefill is not winner:
            ticket.prefill_booking = self.book(self.pool.members[decision.prefill.address], request, lookup)
        self._run_hooks("routed", request, decision)
        ticket.scheduling_s = self.now() - started
        return self._route(request, decision)

    def _rank(self, request: Request, endpoint: Endpoint) -> int | None:
        """Which of the engines behind one port should serve; None leaves that to vLLM's own balancer."""
        caches = self.tracker.caches(endpoint)
        if len(caches) < 2:
            return None
        if (asked := request.headers.get(RANK_HEADER)) is not None:
            return next((rank for rank in caches if str(rank) == asked), None)
        match = request.match(endpoint)
        # A short shared system prompt, or a hot one, must not draw every request to its first holder.
        busy = caches[match.rank].requests if match.rank in caches else 0
        crowded = busy > 4 + 1.25 * endpoint.in_flight / len(caches)
        return match.rank if match.tokens * 2 >= request.prompt_tokens > 0 and not crowded else None

    def _route(self, request: Request, decision: Decision) -> Route:
        port, result = decision.port, decision.profiles[decision.primary]
        destinations = [join_address(e.host, port) if port else e.address for e in result.picked]
        route = Route(destinations, decision.request_headers, decision.reply_headers, decision.served_header)
        route.cached_share = request.match(result.picked[0]).share
        if self.emit_scores:
            route.scores = {e.address: t for e, t in zip(result.candidates, result.totals, strict=True)}
        return route

    def _run_hooks(self, name: str, *arguments: Any) -> None:
        plugin: Plugin[Any]
        for plugin in self._hooks[name]:
            try:
                getattr(plugin, name)(*arguments)
            except Exception as error:
                self.scheduler.failed(plugin, error)

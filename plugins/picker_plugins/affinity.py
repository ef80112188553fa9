"""Scorers of affinity to an adapter or a session."""

import base64
from collections import OrderedDict
from collections.abc import Sequence
from http.cookies import CookieError, SimpleCookie
from typing import Annotated, Any, Literal

from picker.api import Context, Decision, Endpoint, Meta, Params, Request, Scorer, no_effect

_MAX_SESSIONS = 200_000


class LoraAffinityScorer(Scorer[Params]):
    """1 where the adapter is running, 0.8 where there is room for it, 0.6 where it is waiting."""

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        return [self._score(request.target_model, endpoint) for endpoint in endpoints]

    def _score(self, adapter: str, endpoint: Endpoint) -> float:
        if adapter in endpoint.running_adapters:
            return 1.0
        if len(endpoint.running_adapters) + len(endpoint.waiting_adapters) < endpoint.max_adapters:
            return 0.8
        return 0.6 if adapter in endpoint.waiting_adapters else 0.0


class EncodedHeaderConfig(Params, frozen=True):
    header: str = "x-session-token"


class SessionSource(Params, frozen=True):
    header: str = ""
    cookie: str = ""
    attribute: Annotated[Any, no_effect("a session id is read from a header or a cookie")] = None
    producer: Annotated[Any, no_effect("a session id is read from a header or a cookie")] = None


class SessionIdConfig(Params, frozen=True):
    sources: Annotated[tuple[SessionSource, ...], Meta(description="Tried in order.")] = (
        SessionSource("x-session-id"),
    )
    eviction_ttl_seconds: Annotated[float, Meta(gt=0)] = 300.0
    eviction_sweep_seconds: Annotated[Any, no_effect("sessions expire as requests pass")] = None


class SessionParams(Params, frozen=True):
    strategy: Literal["encoded_endpoint_header", "session_id"] = "encoded_endpoint_header"
    encoded_endpoint_header_config: EncodedHeaderConfig = EncodedHeaderConfig()
    session_id_config: SessionIdConfig = SessionIdConfig()
    profile_name: Annotated[str, Meta(description="Whose pick is remembered. Default: the primary.")] = ""


class SessionAffinityScorer(Scorer[SessionParams]):
    """1 for the endpoint that served this session, known from a token or remembered by session id."""

    def __init__(self, name: str, params: SessionParams, context: Context) -> None:
        super().__init__(name, params, context)
        self._header = params.encoded_endpoint_header_config.header.lower()
        self._sessions: OrderedDict[int, tuple[str, float]] = OrderedDict()  # hashed id -> token, expiry

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        token = request.headers.get(self._header, "")
        if self.params.strategy == "session_id":
            token, expires_at = self._sessions.get(hash(self._session_id(request)), ("", 0.0))
            token = token if self.context.now() < expires_at else ""
        return [float(bool(token) and token == _token(endpoint)) for endpoint in endpoints]

    def routed(self, request: Request, decision: Decision) -> None:
        result = decision.profiles.get(self.params.profile_name or decision.primary)
        if not result or not result.picked:
            return
        if self.params.strategy != "session_id":
            decision.reply_headers[self._header] = _token(result.picked[0])
        elif session := self._session_id(request):
            now, sessions = self.context.now(), self._sessions
            expires_at = now + self.params.session_id_config.eviction_ttl_seconds
            sessions[hash(session)] = (_token(result.picked[0]), expires_at)
            sessions.move_to_end(hash(session))
            while len(sessions) > _MAX_SESSIONS or next(iter(sessions.values()))[1] < now:
                sessions.popitem(last=False)

    def _session_id(self, request: Request) -> str:
        for source in self.params.session_id_config.sources:
            if value := request.headers.get(source.header.lower()):
                return value
            try:
                if source.cookie and (
                    found := SimpleCookie(request.headers.get("cookie")).get(source.cookie)
                ):
                    return found.value
            except CookieError:
                continue
        return ""


def _token(endpoint: Endpoint) -> str:
    return base64.b64encode(f"{endpoint.namespace}/{endpoint.name}".encode()).decode()

"""Background tasks that never die unnoticed."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

log = logging.getLogger("picker")
Work = Callable[[], Coroutine[Any, Any, None]]
_MAX_CRASHES, _CRASH_WINDOW_S = 5, 60.0
_BACKOFF_STEP_S = 0.1
_GRID_S = 0.05


class Tasks:
    """A task that raises is restarted. One that keeps raising ends the process, which needs them all."""

    def __init__(self) -> None:
        self.failed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._running: set[asyncio.Task[None]] = set()

    def start(self, name: str, work: Work) -> asyncio.Task[None]:
        task = asyncio.create_task(self._supervise(name, work), name=name)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def fail(self, why: str) -> None:
        if not self.failed.done():
            self.failed.set_result(why)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _supervise(self, name: str, work: Work) -> None:
        crashes: deque[float] = deque(maxlen=_MAX_CRASHES)
        while True:
            try:
                return await work()
            except Exception as error:
                log.exception("%s crashed", name)
                crashes.append(time.monotonic())
                if len(crashes) == _MAX_CRASHES and crashes[-1] - crashes[0] < _CRASH_WINDOW_S:
                    return self.fail(f"{name} keeps crashing: {error}")
            await asyncio.sleep(_BACKOFF_STEP_S * len(crashes))


def grid_delay_s(seconds: float) -> float:
    """About as long, but ending at a moment that all periodic work shares.

    Work that follows a pause finds the CPU's caches cold, and takes several times as long as the same work
    done again at once. So ten timers that fire together cost far less than ten that fire apart.
    """
    if seconds <= 0:
        return 0.0
    step_s, now = min(seconds, _GRID_S), time.monotonic()
    return round((now + seconds) / step_s) * step_s - now


async def sleep_on_grid(seconds: float) -> None:
    await asyncio.sleep(grid_delay_s(seconds))


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    """Sleep until the event is set or the time is up, and clear it."""
    timer = asyncio.get_running_loop().call_later(timeout_s, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()

"""Running asynchronous loops: where they sleep, how they are stopped, and how blocking code drives them."""

import asyncio
import signal
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

Item = TypeVar("Item")


class Bell:
    """Where one loop sleeps.  A ring is kept until that has woken."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self.ring, self.clear = self._event.set, self._event.clear

    async def wait(self, seconds: float | None = None) -> None:
        timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self.ring)
        await self._event.wait()
        self._event.clear()
        if timer is not None:
            timer.cancel()


class Stopped(Exception):
    pass


class Stopper:
    """Lets any thread, or a signal, cut a loop's waits short."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._waiting: asyncio.Future[object] | None = None

    def stop(self) -> None:
        self.is_stopped = True
        if (waiting := self._waiting) is not None:
            with suppress(RuntimeError):  # its loop has just been closed
                waiting.get_loop().call_soon_threadsafe(waiting.cancel)

    async def wait(self, work: Awaitable[Item]) -> Item:
        """Raises Stopped instead of waiting."""
        task = asyncio.ensure_future(work)
        self._waiting = task  # type: ignore[assignment]
        if self.is_stopped:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            if self.is_stopped:
                raise Stopped from None
            raise
        finally:
            self._waiting = None


_stops: list[tuple[Callable[[], object], bool]] = []  # with whether it is of the main thread
_earlier_handlers: dict[int, Any] = {}


def _restore_handlers() -> None:
    while _earlier_handlers:
        number, handler = _earlier_handlers.popitem()
        signal.signal(number, handler or signal.SIG_DFL)


def _on_signal(number: int, frame: object) -> None:
    """The application's own handler is called too.  Python's and asyncio's for SIGINT would leave no grace."""
    earlier = _earlier_handlers.get(number)
    _restore_handlers()
    for stop, _ in list(_stops):
        stop()
    if callable(earlier) and earlier is not signal.default_int_handler and not isinstance(earlier, partial):
        earlier(number, frame)


@contextmanager
def stopping_at_signals(stop: Callable[[], object]) -> Iterator[None]:
    """Has SIGTERM and SIGINT call stop meanwhile, if the main thread has such a block.  A second signal does what it did before."""
    is_main = threading.current_thread() is threading.main_thread()
    for number in (signal.SIGTERM, signal.SIGINT) if is_main and not _earlier_handlers else ():
        _earlier_handlers[number] = signal.signal(number, _on_signal)
    _stops.append((stop, is_main))
    try:
        yield
    finally:
        _stops.remove((stop, is_main))
        if is_main and not any(of_main for _, of_main in list(_stops)):
            _restore_handlers()


def drive(source: AsyncGenerator[Item, None]) -> Iterator[Item]:
    """No event loop is running while the caller has an item, so it may use Django's models."""
    async def step() -> list[Item]:
        async for item in source:
            return [item]
        return []

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        while items := runner.run(step()):
            yield items[0]

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from inspect import isawaitable
from time import monotonic
from typing import Any, TypeVar

from ._calls import unhandled
from ._errors import ErrorListener, report
from ._event import Event, traceparent
from ._handler import Handler
from ._lane import Lane, Node
from ._link import WAIT_SECONDS, Link, backoff, call, parameters
from ._loops import Bell, stopping_at_signals
from ._slots import Slots, Tasks, Threads

TICK_SECONDS = 0.05
SHORT_WAIT_SECONDS = 0.02  # a wait cannot be added to, so one that leaves some lanes out is short
CLAIM_SECONDS = 0.005
RELEASE_SECONDS = 2  # how long after the grace it tries to hand events back

Function = TypeVar("Function", bound=Callable[..., Any])


def _text_array(values: Iterable[object]) -> str:
    return "{" + ",".join('"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"' for value in values) + "}"


class Worker:
    """Calls functions with the events of shared consumers, over two connections to each node.

    database is a connection string; by default, PGHOST and the like say.  For Citus, give nodes instead.
    lease_seconds is how long its events wait for another worker if this one dies.
    grace_seconds is how long jobs may go on after stop(), and timeout_seconds how long the server may take to answer.
    Errors go to on_error, or else to the logger stream_ring.
    """

    def __init__(self, database: str = "", *, nodes: Sequence[str] | None = None, lease_seconds: float = 30,
                 grace_seconds: float = 25, timeout_seconds: float = 15, on_error: ErrorListener | None = None) -> None:
        if not lease_seconds >= 0.5:
            raise ValueError("lease_seconds must be at least 0.5")
        if nodes is not None and (database or not nodes or isinstance(nodes, str)):
            raise TypeError("give either a database or a list of nodes")
        self._databases = list(nodes or [database])
        self._lease_seconds, self._grace_seconds, self._timeout_seconds = lease_seconds, grace_seconds, timeout_seconds
        self._on_error = on_error
        self._handlers: list[Handler] = []
        self._stop_at: float | None = None
        self._has_run = False

    def handle(self, stream: str, consumer: str, *,
               concurrency: int = 1, transaction: bool = False, erased: bool = False) -> Callable[[Function], Function]:
        """A decorator for a function of an event.  Returning acknowledges that, and raising has it tried again.

        With transaction, the function also gets the connection of the transaction that acknowledges the event.
        With erased, it gets erased events too, which otherwise are acknowledged unseen.
        """
        return self._decorator(stream, consumer, concurrency, None, transaction, erased)

    def handle_batches(self, stream: str, consumer: str, *, size: int = 100,
                       concurrency: int = 1, transaction: bool = False, erased: bool = False) -> Callable[[Function], Function]:
        """The same for a function of a list of events.  Those of a batch that fails are then tried singly."""
        return self._decorator(stream, consumer, concurrency, size, transaction, erased)

    def run(self) -> None:
        """Returns after stop(), SIGTERM or SIGINT, once all events are done or handed back."""
        with stopping_at_signals(self.stop), asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self._run())

    async def run_async(self) -> None:
        """The same in an event loop of yours.  Cancelling it stops the worker with no grace."""
        running = asyncio.ensure_future(self._run())
        try:
            with stopping_at_signals(self.stop):
                await asyncio.shield(running)
        except asyncio.CancelledError:
            self._stop_at = monotonic()
            await running
            raise

    def stop(self) -> None:
        """Claims no more.  Jobs that outlast grace_seconds are cancelled.  Any thread may call it."""
        if self._stop_at is None:
            self._stop_at = monotonic() + self._grace_seconds
        for handler in self._handlers:
            handler.is_stopping = True

    def run_pending(self, db: Any) -> int:
        """For tests: calls the functions with what the transaction has published since the last such call, and with
        what they publish in turn.  An error is raised, not retried.  Returns the number of events.
        """
        if any(handler.is_async for handler in self._handlers):
            raise TypeError("the worker has an asynchronous function, so await run_pending_async")
        count, before = 0, -1
        while before < (before := count):
            for handler in self._handlers:
                for events in self._batches(handler, unhandled(handler.stream, handler.consumer).run(db)):
                    copy_context().run(handler.invoke, events, *[db] * handler.transaction)
                    count += len(events)
        return count

    async def run_pending_async(self, db: Any) -> int:
        count, before, trace = 0, -1, traceparent.get()
        while before < (before := count):
            for handler in self._handlers:
                for events in self._batches(handler, await unhandled(handler.stream, handler.consumer).run_async(db)):
                    try:
                        if isawaitable(result := handler.invoke(events, *[db] * handler.transaction)):
                            await result
                    finally:
                        traceparent.set(trace)
                    count += len(events)
        return count

    @staticmethod
    def _batches(handler: Handler, events: list[Event]) -> list[list[Event]]:
        return [events[first:first + handler.batch] for first in range(0, len(events), handler.batch)]

    def _decorator(self, stream: str, consumer: str, concurrency: int, size: int | None,
                   transaction: bool, erased: bool) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            if self._has_run:
                raise TypeError("the worker is running already")
            self._handlers.append(Handler(stream, consumer, function, concurrency, size, transaction, erased))
            return function

        return add

    async def _run(self) -> None:
        if self._has_run or not self._handlers:
            raise TypeError("a worker runs once, after it has been given a function")
        self._has_run = True
        all_slots: list[Slots] = [(Tasks if handler.is_async else Threads)(handler) for handler in self._handlers]
        lanes: list[Lane] = []
        ticker = asyncio.ensure_future(self._tick(all_slots, lanes))
        try:
            await asyncio.gather(*(self._serve(database, all_slots, lanes) for database in self._databases))
        finally:
            ticker.cancel()
            for slots in all_slots:
                await slots.close()

    async def _tick(self, all_slots: list[Slots], lanes: list[Lane]) -> None:
        while True:
            time = monotonic()
            for lane in lanes:
                with lane.handler.lock:
                    if self._stop_at is not None:
                        lane.stop_at, lane.handler.is_stopping = self._stop_at, True
                    lane.expire(time)
                lane.bell.ring()
            for slots in all_slots:
                with slots.handler.lock:
                    slots.handler.review(time, len(self._databases) - 1)
                    slots.start()
                    slots.cut_late(time)
            await asyncio.sleep(TICK_SECONDS)

    async def _serve(self, database: str, all_slots: list[Slots], all_lanes: list[Lane]) -> None:
        commands, waits = Link(database, self._timeout_seconds), Link(database, self._timeout_seconds)
        node = Node(parameters(database, self._timeout_seconds, True), commands, Bell(),
                    self._lease_seconds, self._timeout_seconds, self._on_error)
        lanes = [Lane(slots, node) for slots in all_slots]
        all_lanes += lanes
        watching = asyncio.ensure_future(self._watch(lanes, waits, node.watcher))
        running = asyncio.gather(*(lane.run() for lane in lanes))
        try:
            while not running.done() and (self._stop_at is None or monotonic() < self._stop_at + RELEASE_SECONDS):
                await asyncio.wait([running], timeout=RELEASE_SECONDS / 4)
            if running.done():
                running.result()
        finally:
            running.cancel()
            watching.cancel()
            await asyncio.gather(running, watching, return_exceptions=True)
            await waits.close()
            await commands.close()

    async def _watch(self, lanes: list[Lane], link: Link, bell: Bell) -> None:
        """Waits in the server for the lanes that have run dry."""
        errors = 0
        while self._stop_at is None:
            if not (idle := [lane for lane in lanes if not lane.may_have_work]):
                await bell.wait()
                continue
            try:
                [(ready,)] = await link.transact("SELECT " + call(
                    "client_wait", _text_array(lane.handler.stream for lane in idle), _text_array(lane.handler.consumer for lane in idle),
                    SHORT_WAIT_SECONDS if len(idle) < len(lanes) else WAIT_SECONDS, _text_array(lane.lease or 0 for lane in idle)))
                errors = 0
            except Exception as error:
                # Each lane now finds out for itself whether the trouble is its own.
                report(self._on_error, error, "waiting for events")
                await asyncio.sleep(backoff(errors))
                ready, errors = "1" * len(idle), errors + 1
            for lane, digit in zip(idle, ready):
                if digit == "1":
                    lane.may_have_work = True
                    lane.bell.ring()
            if any(lane.may_have_work for lane in lanes):
                bell.clear()
                await bell.wait(CLAIM_SECONDS)

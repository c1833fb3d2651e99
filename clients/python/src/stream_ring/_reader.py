import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime
from inspect import isawaitable
from typing import Any, Literal

from ._calls import Headers, Key, label, time_text
from ._errors import ErrorListener, GapError, UnknownPositionError, report
from ._event import Event
from ._json import dumps
from ._link import WAIT_SECONDS, Link, backoff, call, is_lasting, select
from ._loops import Stopped, Stopper, drive
from ._query import TEXT, Query, rows_query

PAGE_EVENTS = 1000

Gap = GapError | UnknownPositionError


@dataclass
class Page:
    events: list[Event]
    position: int  # where to go on from, which is past any unwanted events, and past the gap
    gap: Gap | None = None


def _filter_values(keys: Iterable[Key] | None, headers: Headers | None) -> list[str | None]:
    if isinstance(keys, str):
        raise TypeError("keys must be a list")
    return [None if keys is None else dumps([label(key) for key in keys]), None if headers is None else dumps(dict(headers))]


def _to_page(rows: Sequence[Sequence[Any]]) -> Page:
    position, _, sqlstate, kind, message, _, missed, *_ = rows[-1]
    events = [Event(row) for row in rows[:-1]]
    page = Page(events, max(position or 0, events[-1].seq if events else 0))
    if sqlstate == "SR001":
        page.gap = GapError(message)
        page.gap.missed = missed
    elif kind == "gap":
        page.gap = UnknownPositionError(message)
    return page


def read_page(stream: str, after: int, *, keys: Iterable[Key] | None = None, headers: Headers | None = None,
              max_events: int = PAGE_EVENTS) -> Query[Page]:
    """Reads the events after a position, and waits for none."""
    return rows_query(f"client_read({TEXT}, CAST({TEXT} AS bigint), NULL, {TEXT}, {TEXT}, CAST({TEXT} AS integer))",
                      [stream, str(after), *_filter_values(keys, headers), str(max_events)], _to_page)


class Reader:
    """Follows a stream, with no consumer.  It has a connection for as long as a for or an async for is over it.

    after is a position, a time or "latest"; the default is to begin with the oldest event.
    With keys or headers it gets only the events that have one of those keys, and all those members.
    on_gap hears of a gap, after which the reader goes on; by default that error is raised.
    It outlasts trouble with the connection, which goes to on_error or else to the logger stream_ring.
    """

    def __init__(self, stream: str, *, database: str = "", after: int | datetime | Literal["latest"] | None = None,
                 keys: Iterable[Key] | None = None, headers: Headers | None = None, on_gap: Callable[[Gap], object] | None = None,
                 on_error: ErrorListener | None = None, timeout_seconds: float = 15) -> None:
        self.stream = stream

        # What to give as after to go on from here.  It is past the event in hand, and also moves while none is wanted.
        self.position = None if after is None or after == "latest" or isinstance(after, datetime) else int(after)
        self._is_latest = after == "latest"
        self._since = time_text(after) if isinstance(after, datetime) else None
        self._filter = _filter_values(keys, headers)
        self._database, self._timeout_seconds, self._on_gap, self._on_error = database, timeout_seconds, on_gap, on_error
        self._stopper = Stopper()

    def __iter__(self) -> Iterator[Event]:
        for page in drive(self._pages()):
            yield from self._events(page)
            self._meet_gap(page)
            self._pass(page)

    async def __aiter__(self) -> AsyncIterator[Event]:
        async with aclosing(self._pages()) as pages:
            async for page in pages:
                for event in self._events(page):
                    yield event
                if isawaitable(result := self._meet_gap(page)):
                    await result
                self._pass(page)

    def stop(self) -> None:
        """Ends the loop.  Any thread may call it."""
        self._stopper.stop()

    def _events(self, page: Page) -> Iterator[Event]:
        for event in page.events:
            if self._stopper.is_stopped:
                return
            self.position = event.seq
            yield event

    def _meet_gap(self, page: Page) -> Any:
        if page.gap is not None and self._on_gap is None:
            raise page.gap
        return self._on_gap(page.gap) if page.gap and self._on_gap else None

    def _pass(self, page: Page) -> None:
        if not (page.events and self._stopper.is_stopped):
            self.position = page.position

    async def _pages(self) -> AsyncGenerator[Page, None]:
        link = Link(self._database, self._timeout_seconds, needs_primary=False)
        try:
            with suppress(Stopped):
                while not self._stopper.is_stopped:
                    yield await self._stopper.wait(self._fetch(link))
        finally:
            await link.close()

    async def _fetch(self, link: Link) -> Page:
        errors, may_wait = 0, True
        while True:
            try:
                if self.position is None and self._is_latest:
                    [(self.position,)] = await link.transact(select("last_seq", self.stream))
                wait = f"SELECT {call('wait', self.stream, self.position, WAIT_SECONDS, *self._filter)};"
                return _to_page(await link.transact((wait if may_wait and self.position is not None else "") + select(
                    "client_read", self.stream, self.position, self._since if self.position is None else None,
                    *self._filter, PAGE_EVENTS)))
            except UnknownPositionError:
                may_wait = False  # the read says where to go on
            except Exception as error:
                if is_lasting(error):
                    raise
                report(self._on_error, error, f"reading {self.stream}")
                await asyncio.sleep(backoff(errors := errors + 1))

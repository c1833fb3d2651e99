"""The server works out what the store is to do; see sql/install/58_mirrors.sql in the extension."""

import asyncio
import json
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from inspect import isawaitable, iscoroutinefunction
from time import monotonic
from typing import Any

from ._errors import ErrorListener, describe, report
from ._json import loads
from ._link import WAIT_SECONDS, Link, Row, backoff, call, select
from ._loops import Stopped, Stopper, drive, stopping_at_signals

RECENT_ROWS = 100_000  # how many of its latest rows the mirror can take back, if a failover undoes them
BATCH_SECONDS = 2  # a slow store gets no more of a batch after this long, so that the server hears of its progress


@dataclass
class _Batch:
    changes: list[Row]
    errors: dict[str, str] = field(default_factory=dict)
    flush_error: Exception | None = None

    def steps(self) -> Iterator[Row | None]:
        """The changes that there is time for, and then None.  The rest stay due."""
        deadline = monotonic() + BATCH_SECONDS
        for count, change in enumerate(self.changes, 1):
            yield change
            if monotonic() > deadline:
                del self.changes[count:]
        yield None


class Mirror:
    """Keeps a store equal to the tables that are captured into a stream.

    It calls upsert(table, key, row) and delete(table, key), and each call may come again.  A table is named as in
    SQL, with its schema, and a key is as events have it.  A batch of calls counts as done once flush() has returned.
    If that raises, it must discard the batch, since another copy of the mirror may go on from there.

    tables are by default all that are captured.  ledger is the table in which it lists the store's keys, by default
    <stream>_<consumer>_ledger.  timeout_seconds is how long the server may take, as when it sweeps a large table, and the store.
    Errors go to on_error, or else to the logger stream_ring.
    """

    def __init__(self, stream: str, consumer: str, *, upsert: Callable[[str, str, dict[str, Any]], Any],
                 delete: Callable[[str, str], Any], flush: Callable[[], Any] = lambda: None, database: str = "",
                 tables: Sequence[str] | None = None, ledger: str | None = None, on_error: ErrorListener | None = None,
                 timeout_seconds: float = 600) -> None:
        if isinstance(tables, str):
            raise TypeError("tables must be a list")
        self.stream, self.consumer = stream, consumer
        self._upsert, self._delete, self._flush = upsert, delete, flush
        self._tables, self._ledger = None if tables is None else json.dumps(list(tables)), ledger
        self._database, self._timeout_seconds, self._on_error = database, timeout_seconds, on_error
        self._recent: deque[tuple[str, str]] = deque(maxlen=RECENT_ROWS)
        self._applied_seq = self._errors = 0
        self._name = secrets.token_hex(12)
        self._is_unsure = False  # the store has rows that the ledger may not have been told of
        self._stopper = Stopper()

    def run(self) -> None:
        """Returns after stop(), SIGTERM or SIGINT.  It calls the store in this thread."""
        if any(map(iscoroutinefunction, (self._upsert, self._delete, self._flush))):
            return asyncio.run(self.run_async())
        with stopping_at_signals(self.stop):
            for batch in drive(self._batches()):
                for change in batch.steps():
                    with self._noting_errors(batch, change):
                        if isawaitable(self._apply(change)):
                            raise TypeError("the store is asynchronous, so await run_async")

    async def run_async(self) -> None:
        """The same for a store whose functions are asynchronous."""
        with stopping_at_signals(self.stop):
            async with aclosing(self._batches()) as batches:
                async for batch in batches:
                    for change in batch.steps():
                        with self._noting_errors(batch, change):
                            if isawaitable(result := self._apply(change)):
                                await result

    def stop(self) -> None:
        """It ends once the batch in hand is done.  Any thread may call it."""
        self._stopper.stop()

    def _apply(self, change: Row | None) -> Any:
        """None stands for the end of the batch."""
        if change is None:
            return self._flush()
        _, seq, table, key, row = change
        self._applied_seq = max(self._applied_seq, seq)
        if row is None:
            return self._delete(table, key)
        self._recent.append((table, key))
        return self._upsert(table, key, loads(row))

    @contextmanager
    def _noting_errors(self, batch: _Batch, change: Row | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if change is None:
                batch.flush_error = error
                return
            if not batch.errors:
                report(self._on_error, error, f"{self.stream}/{self.consumer}, key {change[3]} of {change[2]}")
            batch.errors[change[0]] = describe(error)

    async def _batches(self) -> AsyncGenerator[_Batch, None]:
        stream, consumer, wait = self.stream, self.consumer, self._stopper.wait
        link, ledger = Link(self._database, self._timeout_seconds), None
        try:
            while not self._stopper.is_stopped:
                try:
                    if ledger is None:
                        [(ledger,)] = await wait(link.transact(select(
                            "client_mirror_open", stream, consumer, self._ledger, self._tables, self._applied_seq,
                            json.dumps(list(self._recent)), self._name if self._is_unsure else None)))
                    batch = _Batch(await wait(link.transact("BEGIN; " + select("client_mirror_due", ledger))))
                    self._is_unsure = bool(batch.changes)
                    if batch.changes:
                        yield batch
                    await self._advance(link, ledger, batch)
                except Stopped:
                    return
                except Exception as error:
                    await link.close()
                    report(self._on_error, error, f"{stream}/{consumer}")
                    ledger, self._errors = None, self._errors + 1
                    with suppress(Stopped):
                        await wait(asyncio.sleep(backoff(self._errors)))
        finally:
            await link.close()

    async def _advance(self, link: Link, ledger: str, batch: _Batch) -> None:
        if batch.flush_error is not None:
            await link.run("ROLLBACK")  # if that succeeds, no other copy has gone ahead
            self._is_unsure = False
            raise batch.flush_error
        outcomes = json.dumps({change[0]: batch.errors.get(change[0]) for change in batch.changes})
        [(step,)] = await link.run(select("client_mirror_advance", self.stream, self.consumer, ledger, self._name, outcomes) + "; COMMIT")
        self._errors, self._is_unsure = 0, False
        if step == "wait":
            await self._stopper.wait(link.transact(f"SELECT {call('wait_for', self.stream, self.consumer, WAIT_SECONDS)}"))
        elif step == "sleep":
            await self._stopper.wait(asyncio.sleep(1))

"""One consumer on one node: its lease, and the calls that keep it filled."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any

from ._errors import ErrorListener, GiveUp, LeaseLostError, Snooze, UnknownPositionError, describe, report
from ._event import Event
from ._handler import Line
from ._link import Link, Row, backoff, select, seq_array
from ._loops import Bell
from ._slots import Slots


@dataclass
class Node:
    """What the lanes of a node share."""

    parameters: dict[str, Any]
    commands: Link
    watcher: Bell
    lease_seconds: float
    timeout_seconds: float
    on_error: ErrorListener | None


class Lane:
    def __init__(self, slots: Slots, node: Node) -> None:
        self.handler, self.node, self.bell = slots.handler, node, Bell()
        self.lease: int | None = None
        self.may_have_work = True  # if not, the node's watcher waits until it may
        self.stop_at = inf  # when a worker that is stopping gives up its jobs
        self.expires_at = self._sync_at = inf
        self._slots = slots
        self._name = f"{socket.gethostname()[:32]}:{os.getpid()}:{secrets.token_hex(6)}"
        self._lines: dict[str | int, Line] = {}
        self._done: list[int] = []
        self._failures: list[dict[str, object]] = []
        self._is_unsure = False  # the server may have events under the lease that are not here
        self._missed = self._errors = 0
        self._claim_at = 0.0
        slots.on_room.append(self.bell.ring)

    async def run(self) -> None:
        while True:
            with self.handler.lock:
                time = monotonic()
                has_news = bool(self._done or self._failures)
                is_last = time > self.stop_at or self.handler.is_stopping and not self._lines
                is_idle = time > self._sync_at and not self._lines and not has_news
                sync = self._is_unsure or time > self._sync_at
                room = self.handler.room() if (self.may_have_work or has_news) and time >= self._claim_at else 0
                if time > self.stop_at:
                    self._abandon()

            if is_last or is_idle:
                is_released = await self._exchange(-1, sync)
                if is_last and (is_released or not has_news or time > self.stop_at):
                    return
            elif room > 0 or has_news or sync:
                await self._exchange(room, sync)
            else:
                await self.bell.wait()

    def expire(self, time: float) -> None:
        if time > self.expires_at:
            if self._lines:
                self.report(LeaseLostError("the lease could not be extended in time"))
            self._abandon()

    def acknowledge(self, events: list[Event]) -> None:
        if self.handler.transaction:
            self.may_have_work = True
        else:
            for event in events:
                self._done.append(event.seq)

    def fail(self, event: Event, error: BaseException) -> None:
        self._failures.append({"seq": event.seq, "seconds": max(0, error.seconds)} if isinstance(error, Snooze)
                              else {"seq": event.seq, "error": describe(error), "final": isinstance(error, GiveUp)})
        self._is_unsure |= self.handler.transaction  # its transaction may have committed after all

    def forget(self, line: Line, early: bool) -> None:
        """The line is empty.  With early, it had events that are to go back."""
        del self._lines[line.key]
        self._is_unsure |= early

    def report(self, error: BaseException, events: Sequence[Event] = ()) -> None:
        which = f", event {events[0].seq}" if len(events) == 1 else f", batch of {len(events)}" if events else ""
        report(self.node.on_error, error, f"{self.handler.stream}/{self.handler.consumer}{which}")

    def _abandon(self) -> None:
        """Gives up all events.  A busy line stays, so that its key has no second job before the first has ended."""
        self.expires_at, self._is_unsure = inf, True
        self.handler.drop_ready(lambda line: line.lane is self)
        for line in self._lines.values():
            self.handler.events -= len(line.events)
            line.events = []
            if line.job is not None:
                line.job.cancel()
        self.bell.ring()

    async def _exchange(self, room: int, sync: bool) -> bool:
        """room is as for the server's function.  Returns whether the call succeeded."""
        handler, node = self.handler, self.node
        with handler.lock:
            done, failures, sync = self._done, self._failures, sync or self._is_unsure
            self._done, self._failures, self._is_unsure = [], [], False
            in_hand = seq_array(event.seq for line in self._lines.values() for event in line.events) if sync else None
        sent_at = monotonic()
        try:
            rows = await node.commands.transact(select(
                "client_exchange", handler.stream, handler.consumer, self._name, self.lease, node.lease_seconds,
                seq_array(done), json.dumps(failures) if failures else None, in_hand, room, handler.per_key()))
        except Exception as error:
            with handler.lock:
                self._done += done
                self._failures += failures
            await self._recover(error, room > 0)
            return False

        with handler.lock:
            self.lease = None if room < 0 else self.lease or (rows[0][10] if rows else None)
            self.expires_at = inf if self.lease is None else sent_at + node.lease_seconds
            if sync or self.lease is None or self._sync_at == inf:
                self._sync_at = self.expires_at - node.lease_seconds * 2 / 3
            if room > 0:
                self._errors = 0
                self.may_have_work = len(rows) == room
                self._accept(rows)
                node.watcher.ring()
        return True

    async def _recover(self, error: Exception, has_claimed: bool) -> None:
        """If the claim is what fails, as at a gap, the news must get through without it."""
        seconds = min(backoff(self._errors), self.node.lease_seconds / 6)
        self._errors += 1
        self.report(error)
        with self.handler.lock:
            self._is_unsure = self.may_have_work = True
            if isinstance(error, (LeaseLostError, UnknownPositionError)):
                self._abandon()
                self.lease, self._sync_at, self._done, self._failures = None, inf, [], []
        self._claim_at = monotonic() + seconds
        if not has_claimed:
            await asyncio.sleep(0.05 if self.handler.is_stopping else seconds)

    def _accept(self, rows: list[Row]) -> None:
        handler, time = self.handler, monotonic()
        for event in map(Event, rows):
            self._missed += event.missed
            if event.erased and not handler.erased:
                self._done.append(event.seq)
                continue
            event.missed, self._missed = self._missed, 0
            key: str | int = event.seq if event.key is None else event.key
            if (line := self._lines.get(key)) is None:
                line = self._lines[key] = Line(self, key, ready_since=time)
                handler.lines += 1
                handler.ready.append(line)
            line.events.append(event)
            handler.events += 1
        if handler.is_stopping:
            handler.review(time, 0)
        self._slots.start()

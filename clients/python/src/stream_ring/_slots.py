"""Where a handler's jobs run: in tasks if its function is asynchronous, and else in threads."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from inspect import isawaitable
from itertools import count
from math import inf
from typing import Any

import psycopg

from ._errors import LeaseLostError, Snooze
from ._handler import Handler, Job
from ._link import backoff, select, seq_array, socket_of

SLICE_SECONDS = 0.002  # jobs that never wait would otherwise keep the event loop from the sockets

# The cursor keeps the function from ending the transaction unnoticed.
_GUARD = b"DECLARE transaction_of_the_worker NO SCROLL CURSOR WITH HOLD FOR SELECT stream_ring.client_refuse_commit()"

# An acknowledgement keeps its keys until the transaction ends, so a process that stops there must lose it.
_UNGUARD = b"CLOSE transaction_of_the_worker; SET LOCAL idle_in_transaction_session_timeout = %d"


class _Deadline:
    """For the library's own statements in a job's transaction.  A pooler with no server leaves them unanswered."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.at = inf
        self.has_called = False

    def restart(self) -> None:
        self.at = time.monotonic() + self._seconds

    @contextmanager
    def around_function(self) -> Iterator[None]:
        self.at, self.has_called = inf, True
        try:
            yield
        except psycopg.Rollback as error:  # psycopg's transaction would swallow it, and the job would seem done
            raise RuntimeError("the function has rolled its transaction back") from error
        finally:
            self.restart()


class Slots:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.on_room: list[Callable[[], object]] = []
        self._loop = asyncio.get_running_loop()
        self._spare: dict[int, list[Any]] = {}  # connections, for each lane
        self._deadlines: dict[socket.socket, _Deadline] = {}
        self._is_telling = False

    def start(self) -> None:
        """Gives each ready line a slot, while there are any.  The caller has the handler's lock."""
        raise NotImplementedError

    def cut_late(self, now: float) -> None:
        """The caller has the handler's lock."""
        for duplicate, deadline in self._deadlines.items():
            if now > deadline.at:
                with suppress(OSError):
                    duplicate.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        for connections in self._spare.values():
            while connections:
                if isawaitable(closing := connections.pop().close()):
                    await closing

    def _take_spare(self, job: Job) -> Any:
        with self.handler.lock:
            spare = self._spare.setdefault(id(job.lane), [])
            return spare.pop() if spare else None

    def _keep_as_spare(self, job: Job, db: psycopg.BaseConnection[Any]) -> bool:
        if db.info.transaction_status != psycopg.pq.TransactionStatus.IDLE or self.handler.is_stopping:
            return False
        self._spare[id(job.lane)].append(db)
        return True

    @staticmethod
    def _report_or_raise(job: Job, deadline: _Deadline, error: Exception) -> None:
        """Trouble before the function is called is no attempt of the event's."""
        if deadline.has_called or job.is_cancelled:
            raise error
        job.lane.report(error)

    @contextmanager
    def _in_time(self, db: psycopg.BaseConnection[Any], deadline: _Deadline) -> Iterator[None]:
        with socket_of(db) as duplicate:
            deadline.restart()
            with self.handler.lock:
                self._deadlines[duplicate] = deadline
            try:
                yield
            finally:
                with self.handler.lock:
                    del self._deadlines[duplicate]

    @staticmethod
    def _unguard(job: Job) -> bytes:
        return _UNGUARD % min(job.lane.node.lease_seconds * 1000, 2**31 - 1)

    def _acknowledgement(self, job: Job) -> bytes:
        if job.is_cancelled:
            raise LeaseLostError("the job has been cancelled")
        seqs = seq_array(event.seq for event in job.events)
        return select("ack_events", self.handler.stream, self.handler.consumer, job.lane.lease, seqs).encode()

    @staticmethod
    def _check(job: Job, acknowledged: int) -> None:
        if job.is_cancelled or acknowledged != len(job.events):
            raise LeaseLostError("the events are done already")

    def _finish(self, job: Job, error: BaseException | None) -> None:
        if error is not None and not job.is_cancelled and not isinstance(error, Snooze):
            job.lane.report(error, job.events)
        with self.handler.lock:
            is_batch = len(job.lines) > 1
            self.handler.finish(job, error)
            if is_batch:
                self.start()
            if not self._is_telling:
                self._is_telling = True
                with suppress(RuntimeError):  # a thread has outlasted the worker
                    self._loop.call_soon_threadsafe(self._tell)

    def _tell(self) -> None:
        self._is_telling = False
        for listener in self.on_room:
            listener()


class Tasks(Slots):
    def __init__(self, handler: Handler) -> None:
        super().__init__(handler)
        self._tasks: set[asyncio.Task[None]] = set()
        self._running = self._starting = 0
        self._slice_end = 0.0

    def start(self) -> None:
        while self._running < self.handler.slots and self._starting < len(self.handler.ready):
            self._running += 1
            self._starting += 1
            self._tasks.add(task := self._loop.create_task(self._fill_slot()))
            task.add_done_callback(self._tasks.discard)

    async def _fill_slot(self) -> None:
        handler, task = self.handler, asyncio.current_task()
        self._starting -= 1
        try:
            while job := handler.take():
                job.task, error = task, None
                try:
                    await (self._transact(job) if handler.transaction else handler.invoke(job.events))
                except GeneratorExit:
                    raise
                except BaseException as failure:
                    error = failure
                job.task = None
                self._finish(job, error)
                if task is not None and task.cancelling():
                    break
                if time.monotonic() > self._slice_end:
                    await asyncio.sleep(0)
                    self._slice_end = time.monotonic() + SLICE_SECONDS / self._running
        finally:
            self._running -= 1

    async def _transact(self, job: Job) -> None:
        deadline = _Deadline(job.lane.node.timeout_seconds)
        for errors in count():
            try:
                return await self._transact_once(job, deadline)
            except (psycopg.Error, OSError) as error:
                self._report_or_raise(job, deadline, error)
            await asyncio.sleep(backoff(errors))

    async def _transact_once(self, job: Job, deadline: _Deadline) -> None:
        db = self._take_spare(job) or await psycopg.AsyncConnection.connect(**job.lane.node.parameters)
        try:
            with self._in_time(db, deadline):
                async with db.transaction():
                    await db.execute(_GUARD)
                    with deadline.around_function():
                        await self.handler.invoke(job.events, db)
                    await db.execute(self._unguard(job))
                    self._check(job, (await (await db.execute(self._acknowledgement(job))).fetchall())[0][0])
        finally:
            if not self._keep_as_spare(job, db):
                await db.close()


class Threads(Slots):
    """They are daemons, so that one that never ends does not keep the process."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler)
        self._work = threading.Condition(handler.lock)
        self._threads = self._idle = 0
        self._is_waking = False

    def start(self) -> None:
        """One thread is woken, and that wakes the next.  Quick jobs so stay on one, instead of all contending."""
        if self._is_waking or not self.handler.ready:
            return
        if self._idle > 0:
            self._is_waking = True
            self._work.notify()
        elif self._threads < self.handler.slots:
            threading.Thread(target=self._fill_slot, name=f"stream_ring {self.handler.consumer}", daemon=True).start()
            self._is_waking = True
            self._threads += 1

    async def close(self) -> None:
        with self._work:
            self._work.notify_all()
        await super().close()

    def _fill_slot(self) -> None:
        handler = self.handler
        with handler.lock:
            self._is_waking = False
        while job := self._await_job():
            error = None
            try:
                self._transact(job) if handler.transaction else self._invoke(job)
            except BaseException as failure:
                error = failure
            self._finish(job, error)

    def _await_job(self) -> Job | None:
        with self.handler.lock:
            while (job := self.handler.take()) is None and not self.handler.is_stopping:
                self._idle += 1
                self._work.wait()
                self._idle -= 1
                self._is_waking = False
            self.start()
            return job

    def _invoke(self, job: Job, *db: object) -> None:
        if (result := self.handler.invoke(job.events, *db)) is not None and isawaitable(result):
            raise TypeError("the function has returned something to await, so it must be declared with async def")

    def _transact(self, job: Job) -> None:
        deadline = _Deadline(job.lane.node.timeout_seconds)
        for errors in count():
            try:
                return self._transact_once(job, deadline)
            except (psycopg.Error, OSError) as error:
                self._report_or_raise(job, deadline, error)
            time.sleep(backoff(errors))

    def _transact_once(self, job: Job, deadline: _Deadline) -> None:
        db = self._take_spare(job) or psycopg.connect(**job.lane.node.parameters)
        try:
            with self._in_time(db, deadline), db.transaction():
                db.execute(_GUARD)
                with deadline.around_function():
                    self._invoke(job, db)
                db.execute(self._unguard(job))
                self._check(job, db.execute(self._acknowledgement(job)).fetchall()[0][0])
        finally:
            if not self._keep_as_spare(job, db):
                db.close()

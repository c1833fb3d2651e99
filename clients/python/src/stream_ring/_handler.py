"""The slots of one function, and the events that wait for them.

The events that a worker has of one key are a line.  A line is ready, or busy with a job, so its events are
done in order and no slot waits for a key.  Slots may be threads, so a handler's lock covers its lines and lanes.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction, signature
from time import monotonic
from typing import TYPE_CHECKING, Any

from ._errors import Snooze
from ._event import Event, traceparent

if TYPE_CHECKING:
    from ._lane import Lane

HORIZON_SECONDS = 0.02  # events are claimed ahead only as far as they can be done in this time
MAX_AHEAD = 4000
MAX_CLAIM = 1000
MAX_PER_KEY = 100
PATIENCE_SECONDS = 0.2  # a line that has waited this long for a slot goes back, as another worker may have one


@dataclass(slots=True, eq=False)
class Line:
    lane: "Lane"
    key: str | int
    events: list[Event] = field(default_factory=list)
    job: "Job | None" = None  # it has the first events, as many as are taken
    taken: int = 0
    suspects: int = 0  # how many of its first events were in a batch that failed
    ready_since: float = 0

    def is_alone(self) -> bool:
        """An event that has failed before has a job to itself, so that it fails no others."""
        return self.suspects > 0 or self.events[0].attempt > 1


@dataclass(slots=True, eq=False)
class Job:
    """One call of the function."""

    lane: "Lane"
    lines: list[Line]
    events: list[Event]
    began: float
    is_cancelled: bool = False
    task: asyncio.Task[None] | None = None

    def cancel(self) -> None:
        if self.task is not None and not self.is_cancelled:
            self.task.get_loop().call_soon(self._interrupt)
        self.is_cancelled = True

    def _interrupt(self) -> None:
        if self.task is not None:
            self.task.cancel()


@dataclass(eq=False)
class Handler:
    stream: str
    consumer: str
    function: Callable[..., Any]
    slots: int
    size: int | None  # of a batch, if the function takes those
    transaction: bool
    erased: bool

    def __post_init__(self) -> None:
        self.batch = 1 if self.size is None else self.size
        if not all(isinstance(count, int) and count > 0 for count in (self.slots, self.batch)):
            raise ValueError("concurrency and size must be whole numbers above 0")
        if isgeneratorfunction(self.function) or isasyncgenfunction(self.function):
            raise TypeError("the function is a generator, so calling it would do none of its work")
        try:
            signature(self.function, follow_wrapped=False).bind(*[None] * (1 + self.transaction))
        except TypeError:
            raise TypeError(f"the function must take {'an event and a db' if self.transaction else 'one argument'}") from None
        except ValueError:
            pass  # one in C may not say what it takes
        self.is_async = iscoroutinefunction(self.function) or iscoroutinefunction(type(self.function).__call__)
        self.lock = threading.RLock()
        self.is_stopping = False
        self.events = self.lines = 0  # of all its lanes
        self.ready: deque[Line] = deque()
        self._event_seconds = HORIZON_SECONDS

    def room(self) -> int:
        """How many more events it could use.  One key's long line must not leave the other slots empty."""
        ahead = min(MAX_AHEAD, int(self.slots * HORIZON_SECONDS / self._event_seconds))
        wanted = max(self.slots * self.batch + ahead - self.events, (self.slots - self.lines) * self.batch)
        return 0 if self.is_stopping else max(0, min(wanted, max(MAX_CLAIM, self.batch)))

    def per_key(self) -> int:
        return max(self.batch, min(MAX_PER_KEY, int(HORIZON_SECONDS / self._event_seconds)))

    def review(self, time: float, spare: int) -> None:
        """Hands back the lines that wait in vain, but for some by which claims on several nodes may overshoot."""
        if self.is_stopping:
            self.drop_ready(lambda line: True)
        elif len(self.ready) > spare and self.ready[spare].ready_since < time - PATIENCE_SECONDS:
            self._event_seconds = max(self._event_seconds, PATIENCE_SECONDS * self.slots)
            while len(self.ready) > spare:
                self._drop(self.ready.pop(), True)

    def drop_ready(self, test: Callable[[Line], bool]) -> None:
        for _ in range(len(self.ready)):
            if test(line := self.ready.popleft()):
                self._drop(line, True)
            else:
                self.ready.append(line)

    def invoke(self, events: list[Event], *db: object) -> Any:
        """The call itself.  A batch has no one trace."""
        trace = events[0].headers.get("traceparent") if len(events) == 1 else None
        traceparent.set(trace if isinstance(trace, str) else None)
        return self.function(events[0] if self.size is None else list(events), *db)

    def take(self) -> Job | None:
        ready, time = self.ready, monotonic()
        if not ready or time > ready[0].lane.expires_at:
            return None
        job = Job(ready[0].lane, [], [], time)
        size = 1 if ready[0].is_alone() else self.batch
        while True:
            line = ready.popleft()
            events = line.events[:size - len(job.events)]
            line.job, line.taken = job, len(events)
            job.lines.append(line)
            job.events += events
            for event in events:
                event._job = job
            if len(job.events) == size or not ready or ready[0].lane is not job.lane or ready[0].is_alone():
                return job

    def finish(self, job: Job, error: BaseException | None) -> None:
        time = monotonic()
        self._event_seconds += ((time - job.began) / len(job.events) + 1e-7 - self._event_seconds) / 8
        for line in job.lines:
            line.job = None
            if job.is_cancelled:
                line.suspects = 0
            elif error is None:
                del line.events[:line.taken]
                line.suspects = max(0, line.suspects - 1)
                self.events -= line.taken
            elif len(job.events) > 1 and not isinstance(error, Snooze):
                line.suspects = line.taken
            else:
                # The server takes the key's later events back too.
                job.lane.fail(line.events[0], error)
                self._drop(line, False)
                continue
            if not line.events or self.is_stopping:
                self._drop(line, True)
            else:
                line.ready_since = time
                self.ready.append(line)
        if error is None and not job.is_cancelled:
            job.lane.acknowledge(job.events)
        job.events, job.lines = [], []  # or only the cycle collector would free them

    def _drop(self, line: Line, early: bool) -> None:
        self.events -= len(line.events)
        self.lines -= 1
        line.lane.forget(line, early and bool(line.events))

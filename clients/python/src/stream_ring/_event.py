from collections.abc import Sequence
from contextvars import ContextVar
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from ._json import loads

if TYPE_CHECKING:
    from ._handler import Job

# The header "traceparent" that events get here.  In a worker's function it is that of the event.
traceparent: ContextVar[str | None] = ContextVar("traceparent", default=None)

_UNPARSED: Any = object()


class Event:
    """An event, as a reader or a worker gets it.  Its JSON is parsed when it is first used."""

    __slots__ = ("seq", "key", "missed", "txn", "last_in_txn", "attempt",
                 "_epoch", "_kind", "_text", "_header_text", "_payload", "_headers", "_job")

    seq: int
    key: str | None
    missed: int  # how many events were lost before this one, for a consumer with on_gap => 'skip'
    txn: int
    last_in_txn: bool
    attempt: int  # 1 the first time that a worker gets it
    _text: str | None
    _header_text: str | None

    def __init__(self, row: Sequence[Any]) -> None:
        (self.seq, self._epoch, self.key, self._kind, self._text, self._header_text,
         self.missed, self.txn, self.last_in_txn) = row[:9]
        self.attempt = row[9] if len(row) > 9 else 1
        self._payload = self._headers = _UNPARSED
        self._job: Job | None = None

    def __repr__(self) -> str:
        return f"Event(seq={self.seq}, key={self.key!r})"

    @property
    def payload(self) -> Any:
        """Parsed JSON, a str or bytes, by the stream's payload_type.  It is None if the event has been erased."""
        if self._payload is _UNPARSED:
            text, kind = self._text, self._kind
            self._payload = text if text is None or kind == "text" else loads(text) if kind == "json" else bytes.fromhex(text)
        return self._payload

    @property
    def text(self) -> str | None:
        """A JSON payload as it was published."""
        return None if self._kind == "bytea" else self._text

    @property
    def erased(self) -> bool:
        return self._text is None

    @property
    def headers(self) -> dict[str, Any]:
        if self._headers is _UNPARSED:
            self._headers = loads(self._header_text) if self._header_text else {}
        headers: dict[str, Any] = self._headers
        return headers

    @property
    def published_at(self) -> datetime:
        return datetime.fromtimestamp(self._epoch, timezone.utc)

    @property
    def cancelled(self) -> bool:
        """True once it is no longer this worker's.  A thread cannot be stopped, so a long job should look."""
        return self._job is not None and self._job.is_cancelled

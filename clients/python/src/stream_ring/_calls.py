"""What an application does in its own transaction, apart from how a statement is run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from ._event import Event, traceparent
from ._json import dumps
from ._query import TEXT, Query, rows_query

Key = str | int | Decimal | UUID
Headers = Mapping[str, Any]

_HEADERS = f"CAST({TEXT} AS jsonb)"


@dataclass
class Message:
    """An event of a batch."""

    payload: Any
    key: Key | None = None
    dedupe_id: Key | None = None
    headers: Headers | None = None


def label(key: Key | None) -> str | None:
    if isinstance(key, bool) or not (key is None or isinstance(key, (str, int, Decimal, UUID))):
        raise TypeError(f"a key or an id must be a str, an int, a Decimal or a UUID, not a {type(key).__name__}")
    return key if key is None or isinstance(key, str) else str(key)


def _traced(headers: Headers | None) -> dict[str, Any] | None:
    trace = traceparent.get()
    return {**({"traceparent": trace} if trace else {}), **(headers or {})} or None


def _headers_text(headers: Headers | None) -> str | None:
    return dumps(everything) if (everything := _traced(headers)) else None


def _first_arguments(stream: str, payload: Any) -> tuple[str, list[str | None]]:
    """Only the server knows whether a string is to be JSON."""
    if isinstance(payload, (bytes, bytearray, memoryview)):
        return f"{TEXT}, decode({TEXT}, 'hex')", [stream, payload.hex()]
    if isinstance(payload, str):
        return f"{TEXT}, stream_ring.client_string({TEXT}, {TEXT})", [stream, stream, payload]
    return f"{TEXT}, {TEXT}", [stream, dumps(payload)]


def publish(stream: str, payload: Any, *,
            key: Key | None = None, dedupe_id: Key | None = None, headers: Headers | None = None) -> Query[None]:
    """Publishes an event when the transaction commits."""
    first, values = _first_arguments(stream, payload)
    return Query(f"stream_ring.publish({first}, {TEXT}, {TEXT}, {_HEADERS})",
                 [*values, label(key), label(dedupe_id), _headers_text(headers)], lambda _: None)


def publish_batch(stream: str, messages: Iterable[Message | Mapping[str, Any]]) -> Query[int]:
    """Publishes many events to a json stream in one call.  Returns how many were no repeats."""
    def array(values: list[Any]) -> str | None:
        return dumps(values) if any(value is not None for value in values) else None

    batch = [message if isinstance(message, Message) else Message(**message) for message in messages]
    return Query(f"stream_ring.publish_batch({TEXT}, CAST({TEXT} AS json), {TEXT}, {TEXT}, {_HEADERS})",
                 [stream, dumps([message.payload for message in batch]), array([label(message.key) for message in batch]),
                  array([label(message.dedupe_id) for message in batch]), array([_traced(message.headers) for message in batch])],
                 int)


def time_text(time: datetime) -> str:
    if time.utcoffset() is None:
        raise ValueError("a datetime must have a time zone")
    return time.isoformat()


def schedule(stream: str, payload: Any, when: datetime | timedelta | float, *,
             key: Key | None = None, id: Key | None = None, headers: Headers | None = None, replace: bool = True) -> Query[bool]:
    """Has the server publish an event at a time, or after a delay.  Returns whether this event now waits."""
    first, values = _first_arguments(stream, payload)
    if isinstance(when, datetime):
        due_at, time = f"CAST({TEXT} AS timestamptz)", time_text(when)
    else:
        due_at = f"clock_timestamp() + make_interval(secs => CAST({TEXT} AS float8))"
        if not isinstance(when, timedelta) and when >= 1e9:
            raise ValueError("when must be a datetime, a timedelta, or seconds from now")
        time = str(when.total_seconds() if isinstance(when, timedelta) else float(when))
    return Query(f"stream_ring.schedule({first}, {due_at}, {TEXT}, {TEXT}, {_HEADERS}, CAST({TEXT} AS boolean))",
                 [*values, time, label(key), label(id), _headers_text(headers), str(bool(replace))], lambda text: text == "true")


def unschedule(stream: str, id: Key) -> Query[bool]:
    """Cancels a scheduled event.  Returns whether it was still waiting."""
    return Query(f"stream_ring.unschedule({TEXT}, {TEXT})", [stream, label(id)], lambda text: text == "true")


def pending(stream: str) -> Query[list[Event]]:
    """For tests: what the transaction has published so far, numbered from 1."""
    return unhandled(stream, None)


def unhandled(stream: str, consumer: str | None) -> Query[list[Event]]:
    return rows_query(f"client_pending({TEXT}, {TEXT})", [stream, consumer], lambda rows: [Event(row) for row in rows])

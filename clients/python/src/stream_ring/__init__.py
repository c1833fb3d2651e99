"""Workers, readers and mirrors for the PostgreSQL extension stream_ring.

The calls for a connection that is asynchronous are in stream_ring.aio.
"""

from ._calls import Message
from ._errors import (
    GapError, GiveUp, LeaseLostError, OutOfMemoryError, Snooze, StreamFullError, StreamRingError,
    UnknownPositionError, typed_error)
from ._event import Event, traceparent
from ._json import dumps, loads
from ._mirror import Mirror
from ._reader import Page, Reader
from ._sync import pending, publish, publish_batch, read_page, schedule, unschedule
from ._worker import Worker

__all__ = [
    "Event", "GapError", "GiveUp", "LeaseLostError", "Message", "Mirror", "OutOfMemoryError", "Page", "Reader", "Snooze",
    "StreamFullError", "StreamRingError", "UnknownPositionError", "Worker", "dumps", "loads", "pending", "publish",
    "publish_batch", "read_page", "schedule", "traceparent", "typed_error", "unschedule"]

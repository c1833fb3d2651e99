import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from traceback import format_exception_only

from psycopg import OperationalError

# Hears of each error that the library carries on after, and of the work that met it.
ErrorListener = Callable[[BaseException, str], object]

_logger = logging.getLogger("stream_ring")


class StreamRingError(Exception):
    """An error that is particular to streams.  All others are the driver's own."""

    sqlstate: str
    hint: str | None = None


class GapError(StreamRingError):
    """Events after the position are lost.  A reader is told how many."""

    sqlstate = "SR001"
    missed: int | None = None


class UnknownPositionError(StreamRingError):
    """The stream never had that position."""

    sqlstate = "SR002"


class StreamFullError(StreamRingError):
    sqlstate = "SR003"


class OutOfMemoryError(StreamRingError):
    sqlstate = "SR004"


class LeaseLostError(StreamRingError):
    sqlstate = "SR005"


_TYPES: dict[object, type[StreamRingError]] = {kind.sqlstate: kind for kind in StreamRingError.__subclasses__()}


def typed_error(error: BaseException) -> BaseException:
    """The StreamRingError that a driver's error stands for, or else that error.  It is for those that a commit raises."""
    inner: BaseException | None = error
    while inner is not None and not isinstance(inner, StreamRingError):
        if kind := _TYPES.get(getattr(inner, "sqlstate", None) or getattr(inner, "pgcode", None)):
            typed = kind(str(inner))
            typed.hint = getattr(getattr(inner, "diag", None), "message_hint", None)
            typed.__cause__ = error
            return typed
        inner = inner.__cause__
    return error


@contextmanager
def typing_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (typed := typed_error(error)) is error:
            raise
        raise typed from error


class Snooze(Exception):
    """Raised by a worker's function: the event comes again after that long, with no attempt used."""

    def __init__(self, seconds: float | timedelta) -> None:
        super().__init__(seconds)
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not self.seconds <= 1e9:
            raise ValueError(f"cannot snooze for {seconds} seconds")


class GiveUp(Exception):
    """Raised by a worker's function: the event is out of attempts at once."""


def report(listener: ErrorListener | None, error: BaseException, where: str) -> None:
    try:
        if listener is None and isinstance(error, (OperationalError, StreamRingError)):
            _logger.error("%s: %s", where, error)
        elif listener is None:
            _logger.error("%s", where, exc_info=error)
        else:
            listener(error, where)
    except Exception:
        _logger.exception("on_error has failed")


def describe(error: BaseException) -> str:
    """An error as the server is to keep it, in hex, since its text may be any."""
    return "".join(format_exception_only(type(error), error)).strip()[:1000].encode(errors="backslashreplace").hex()

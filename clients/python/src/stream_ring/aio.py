"""Calls whose first argument is psycopg's AsyncConnection, or SQLAlchemy's AsyncSession or AsyncConnection."""

from . import _calls, _reader
from ._query import awaitable

publish = awaitable(_calls.publish)
publish_batch = awaitable(_calls.publish_batch)
schedule = awaitable(_calls.schedule)
unschedule = awaitable(_calls.unschedule)
pending = awaitable(_calls.pending)
read_page = awaitable(_reader.read_page)

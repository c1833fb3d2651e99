"""Calls whose first argument is a connection of psycopg's or Django's, or a session or connection of SQLAlchemy's."""

from . import _calls, _reader
from ._query import blocking

publish = blocking(_calls.publish)
publish_batch = blocking(_calls.publish_batch)
schedule = blocking(_calls.schedule)
unschedule = blocking(_calls.unschedule)
pending = blocking(_calls.pending)
read_page = blocking(_reader.read_page)

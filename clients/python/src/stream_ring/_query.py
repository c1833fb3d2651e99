"""Statements on a connection of the caller's.

Every parameter is a string or None, and the result is one string, so that no driver converts anything.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from inspect import isawaitable, iscoroutinefunction
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import psycopg
from psycopg.rows import tuple_row

from ._errors import typing_errors

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

TEXT = "CAST(? AS text)"  # a parameter


@dataclass
class Query(Generic[Result]):
    expression: str  # with a ? for each value
    values: list[str | None]
    convert: Callable[[str], Result]

    def _statement(self, places: list[str]) -> str:
        return f"SELECT CAST({self.expression} AS text)".replace("?", "{}").format(*places)

    def _for_driver(self) -> tuple[str, list[str | None]]:
        return self._statement(["%s"] * len(self.values)), self.values

    def _for_sqlalchemy(self) -> tuple[Any, dict[str, str | None]]:
        values = {f"p{place}": value for place, value in enumerate(self.values)}
        return import_module("sqlalchemy").text(self._statement([f":{name}" for name in values])), values

    def _result(self, row: Any) -> Result:
        (text,) = row.values() if isinstance(row, Mapping) else row
        return self.convert(text)

    def run(self, db: Any) -> Result:
        if iscoroutinefunction(getattr(db, "execute", None)):
            raise TypeError("this connection is asynchronous, so await the call of the same name in stream_ring.aio")
        with typing_errors():
            if _is_sqlalchemy(db):
                return self._result(db.execute(*self._for_sqlalchemy()).one())
            with _cursor(db) as cursor:
                cursor.execute(*self._for_driver())
                return self._result(cursor.fetchone())

    async def run_async(self, db: Any) -> Result:
        with typing_errors():
            if _is_sqlalchemy(db):
                reply = db.execute(*self._for_sqlalchemy())
                return self._result((await reply if isawaitable(reply) else reply).one())
            if not isinstance(db, (psycopg.AsyncConnection, psycopg.AsyncCursor)):
                return self.run(db)
            async with _cursor(db) as cursor:
                await cursor.execute(*self._for_driver())
                return self._result(await cursor.fetchone())


def _is_sqlalchemy(db: Any) -> bool:
    return hasattr(db, "get_bind") or hasattr(db, "dialect")


def _cursor(db: Any) -> Any:
    """A new cursor, so that one of the caller's keeps its rows."""
    connection = db if hasattr(db, "cursor") and callable(db.cursor) else db.connection
    if isinstance(connection, (psycopg.Connection, psycopg.AsyncConnection)):
        return connection.cursor(row_factory=tuple_row)
    return connection.cursor()


def rows_query(call: str, values: list[str | None], convert: Callable[[list[list[Any]]], Result]) -> Query[Result]:
    """For a function that returns events."""
    return Query(f"(SELECT coalesce(json_agg(e), '[]') FROM stream_ring.{call} e)", values,
                 lambda text: convert([list(row.values()) for row in json.loads(text)]))


def blocking(make: Callable[Arguments, Query[Result]]) -> Callable[Concatenate[Any, Arguments], Result]:
    def call(db: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return make(*args, **kwargs).run(db)

    call.__name__, call.__doc__ = make.__name__, make.__doc__
    return call


def awaitable(make: Callable[Arguments, Query[Result]]) -> Callable[Concatenate[Any, Arguments], Awaitable[Result]]:
    async def call(db: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await make(*args, **kwargs).run_async(db)

    call.__name__, call.__doc__ = make.__name__, make.__doc__
    return call

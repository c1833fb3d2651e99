"""A connection of the library's own.

It keeps no state in its session and prepares no statement, so a pooler may give each call another backend.
"""

import asyncio
import os
import random
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ._errors import StreamRingError, typing_errors

WAIT_SECONDS = 5  # how long the server is asked to sleep at a time

Row = tuple[Any, ...]


def call(name: str, *values: object) -> str:
    """A call of a function of the extension's.  Whatever standard_conforming_strings is, the literals mean the same."""
    def literal(value: object) -> str:
        return "NULL" if value is None else "E'" + str(value).replace("\\", "\\\\").replace("'", "''") + "'"

    return f"stream_ring.{name}({', '.join(map(literal, values))})"


def select(name: str, *values: object) -> str:
    return f"SELECT * FROM {call(name, *values)}"


def seq_array(seqs: Iterable[int]) -> str:
    return "{" + ",".join(map(str, seqs)) + "}"


def is_lasting(error: Exception) -> bool:
    """Will the same call fail again, however long one waits?"""
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return error.sqlstate[:2] not in ("08", "40", "53", "55", "57")
    return not isinstance(error, (psycopg.OperationalError, OSError, StreamRingError))


def backoff(failures: int) -> float:
    """Seconds to wait after that many failures in a row."""
    return min(0.025 * 2.0 ** min(failures, 10), 4) * random.uniform(0.75, 1.25)


def parameters(database: str, timeout_seconds: float, needs_primary: bool) -> dict[str, Any]:
    """For connect().  With several hosts, libpq looks for one that will do.  A host that vanishes fails any call."""
    if not isinstance(database, str):
        raise TypeError("a database is a connection string or a URL")
    third = max(2, round(min(timeout_seconds, 30) / 3))
    return {"fallback_application_name": "stream-ring", "connect_timeout": third, "tcp_user_timeout": 3000 * third,
            "keepalives_idle": third, "keepalives_interval": third, "keepalives_count": 2,
            **({"target_session_attrs": "primary"} if needs_primary else {}), **conninfo_to_dict(database),
            "client_encoding": "UTF8", "autocommit": True, "prepare_threshold": None}


def socket_of(connection: psycopg.BaseConnection[Any]) -> socket.socket:
    """A duplicate, which the caller closes.  Shutting it down fails the call that the connection is waiting in."""
    return socket.socket(fileno=os.dup(connection.fileno()))


class Link:
    def __init__(self, database: str, timeout_seconds: float, needs_primary: bool = True) -> None:
        self._parameters = parameters(database, timeout_seconds, needs_primary)
        self._seconds = timeout_seconds + WAIT_SECONDS
        self._connection: psycopg.AsyncConnection[Row] | None = None
        self._turn = asyncio.Lock()

    async def transact(self, statements: str) -> list[Row]:
        """Runs statements in one transaction, whatever the role's default settings."""
        return await self.run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
                              f"SET LOCAL statement_timeout = {round(self._seconds * 1000)}; {statements}")

    async def run(self, statements: str) -> list[Row]:
        """Returns the rows of the last query among the statements.

        Calls take turns.  It connects only at first and after a call has failed, so a transaction never goes on
        unawares on another connection.  A call that is cancelled or late ends by the loss of its socket: psycopg
        would ask the server to cancel it, and wait for an answer that may never come.
        """
        async with self._turn:
            sending = asyncio.ensure_future(self._send(statements))
            timer = asyncio.get_running_loop().call_later(self._seconds + 1, self._cut, sending)
            try:
                with typing_errors():
                    return await asyncio.shield(sending)
            except BaseException:
                self._cut(sending)
                await asyncio.gather(sending, return_exceptions=True)
                await self.close()
                raise
            finally:
                timer.cancel()

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()

    def _cut(self, sending: asyncio.Task[list[Row]]) -> None:
        if sending.done():
            return
        if self._connection is None:
            sending.cancel()
            return
        with suppress(OSError, psycopg.Error), socket_of(self._connection) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    async def _send(self, statements: str) -> list[Row]:
        if self._connection is None:
            try:
                self._connection = await psycopg.AsyncConnection.connect(**self._parameters)
            except asyncio.CancelledError:
                raise TimeoutError("the server did not answer in time") from None
        cursor = await self._connection.execute(statements.encode())
        rows: list[Row] = []
        while True:
            if cursor.pgresult is not None and cursor.pgresult.nfields > 0:
                rows = await cursor.fetchall()
            if not cursor.nextset():
                return rows

"""The twin of calls.js, with psycopg, Django and SQLAlchemy."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from inspect import isawaitable

import django
import psycopg
import sqlalchemy.orm
import stream_ring as ring
from django.conf import settings
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from stream_ring import Message, aio

AWKWARD = 'it\'s "?" $1 %s :p0 {} \\ → 😀'

os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}})
django.setup()
plain = psycopg.connect(autocommit=True)


def check(name, got, expected):
    print(name, ascii(got), ascii(expected), sep="\t")


async def done(result):
    return await result if isawaitable(result) else result


@asynccontextmanager
async def with_psycopg():
    with psycopg.connect(row_factory=dict_row) as db:
        yield db.cursor()


@asynccontextmanager
async def with_asyncio():
    async with await psycopg.AsyncConnection.connect() as db:
        yield db


@asynccontextmanager
async def with_django():
    from django.db import connection, transaction
    with transaction.atomic():
        yield connection


@asynccontextmanager
async def with_sqlalchemy():
    with sqlalchemy.orm.Session(sqlalchemy.create_engine("postgresql+psycopg2://")) as session, session.begin():
        yield session


@asynccontextmanager
async def with_sqlalchemy_asyncio():
    engine = create_async_engine("postgresql+asyncpg://")
    try:
        async with AsyncSession(engine) as session, session.begin():
            yield session
    finally:
        await engine.dispose()


def stored(stream):
    return ring.read_page(plain, stream, 0).events


async def calls(name, transaction, api):
    payloads = [{"big": 2 ** 70, "fine": Decimal("0.10000000000000000001")}, [1, 2], [], AWKWARD, None, False]
    plain.execute("SELECT stream_ring.reset_stream(stream) FROM stream_ring.streams")

    async with transaction() as db:
        for payload in payloads:
            await done(api.publish(db, "json", payload))
        await done(api.publish(db, "text", AWKWARD, key=2 ** 63, headers={"a": AWKWARD}))
        await done(api.publish(db, "bytea", b"\0\xff"))
        check(f"{name}: a batch drops repeats", await done(api.publish_batch(
            db, "json", [Message(1, AWKWARD, 7), {"payload": 2, "dedupe_id": "7"}, Message("3", headers={"h": 1})])), 2)
        check(f"{name}: timers", [await done(api.schedule(db, "json", 1, timedelta(hours=1), id=1)),
                                  await done(api.schedule(db, "text", "x", datetime(2096, 1, 1, tzinfo=timezone.utc))),
                                  await done(api.schedule(db, "json", 2, 1, id=1, replace=False)),
                                  await done(api.unschedule(db, "json", 2))], [True, True, False, False])
        check(f"{name}: pending", [event.payload for event in await done(api.pending(db, "text"))], [AWKWARD])
    check(f"{name}: payloads", [event.payload for event in stored("json")], [*payloads, 1, "3"])
    check(f"{name}: keys and headers", [(event.key, event.headers) for event in stored("text") + stored("json")[-2:]],
          [("9223372036854775808", {"a": AWKWARD}), (AWKWARD, {}), (None, {"h": 1})])
    check(f"{name}: bytes", stored("bytea")[0].payload, b"\0\xff")
    check(f"{name}: a timer waits", ring.unschedule(plain, "json", "1"), True)

    failure = None
    try:
        async with transaction() as db:
            await done(api.publish(db, "bytea", b"1"))
            await done(api.publish_batch(db, "full", [Message(1), Message(2)]))
    except Exception as error:
        failure = type(error).__name__
    check(f"{name}: errors are typed", failure, "StreamFullError")
    check(f"{name}: and roll back", len(stored("bytea")), 1)

    worker, seen = ring.Worker(), []
    worker.handle("json", "sevens", transaction=True)(lambda event, db: api.publish(db, "text", f"saw {event.payload}"))
    worker.handle_batches("text", "all")(lambda events: seen.extend((event.payload, event.headers) for event in events))
    run = worker.run_pending_async if api is aio else worker.run_pending
    with suppress(InterruptedError):
        async with transaction() as db:
            token = ring.traceparent.set("trace")
            await done(api.publish(db, "json", 1, headers={"tenant": 7}))
            ring.traceparent.reset(token)
            await done(api.publish(db, "json", 2, headers={"tenant": 8}))
            check(f"{name}: a test runs a worker over its events, once", [await done(run(db)), await done(run(db)), seen],
                  [2, 0, [("saw 1", {"traceparent": "trace"})]])
            raise InterruptedError


def refusal(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except (TypeError, ValueError):
        return True
    return False


async def main():
    await calls("psycopg", with_psycopg, ring)
    await calls("psycopg with asyncio", with_asyncio, aio)
    await calls("Django", with_django, ring)
    await calls("SQLAlchemy", with_sqlalchemy, ring)
    await calls("SQLAlchemy with asyncio", with_sqlalchemy_asyncio, aio)
    async with with_asyncio() as db:
        check("what would be changed or dropped on the way is refused",
              [refusal(ring.publish, plain, "json", float("nan")), refusal(ring.publish, plain, "json", 1, key=b"k"),
               refusal(ring.schedule, plain, "json", 1, datetime(2096, 1, 1)), refusal(ring.publish, db, "json", 1),
               refusal(ring.schedule, plain, "json", 1, 1.8e9), refusal(ring.Worker().handle("json", "c"), lambda event: (yield))],
              [True] * 6)


asyncio.run(main())

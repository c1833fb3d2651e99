"""The twin of play.js, with functions that are blocking or asynchronous."""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from contextlib import contextmanager
from datetime import datetime

import psycopg
import stream_ring
from stream_ring import aio

is_async, role, options = sys.argv[1] == "asyncio", sys.argv[2], json.loads(sys.argv[3])
nodes = [f"host={','.join(s['host'] for s in servers)} port={','.join(str(s['port']) for s in servers)}"
         f" user={options['user']} dbname={options['dbname']}" for servers in options["nodes"]]
EFFECT = "INSERT INTO effects (key, n) VALUES (%s, %s)"
snoozed = set()

# psycopg warns when it cannot roll back on a connection that is lost.
logging.getLogger("psycopg").setLevel(logging.ERROR)


def say(kind, **members):
    os.write(1, (stream_ring.dumps({"kind": kind, "time": time.time(), **members}) + "\n").encode(errors="replace"))


def on_error(error, where):
    say("error", where=where, sqlstate=getattr(error, "sqlstate", None), message=str(error))


def shown(event):
    return {"seq": event.seq, "key": event.key, "attempt": event.attempt, "missed": event.missed, "headers": event.headers,
            "payload": event.payload.hex() if isinstance(event.payload, bytes) else event.payload}


def script(event):
    return event.payload if isinstance(event.payload, dict) else {}


@contextmanager
def logged(consumer, given):
    events, outcome = given if isinstance(given, list) else [given], "failed"
    for event in events:
        say("start", consumer=consumer, size=len(events), **shown(event))
    try:
        yield events
        outcome = "end"
    finally:
        for event in events:
            say("cancelled" if event.cancelled else outcome, consumer=consumer, **shown(event))


def conclude(event):
    if script(event).get("fail", 0) >= event.attempt:
        if script(event)["n"] == 7:
            raise psycopg.Rollback
        raise SystemExit("nul \0, arrow →, half \ud800")
    if script(event).get("giveup"):
        raise stream_ring.GiveUp("hopeless")
    if script(event).get("snooze") and event.seq not in snoozed:
        snoozed.add(event.seq)
        raise stream_ring.Snooze(script(event)["snooze"])


def seconds_of(event):
    return float(script(event).get("sleep", 0)) if event.attempt == 1 else 0


def function_for(consumer):
    def blocking(given, db=None):
        with logged(consumer, given) as events:
            for event in events:
                if db:
                    db.execute(EFFECT, [event.key, event.payload["n"]])
                if "ends" in script(event) and event.attempt == 1:
                    db.execute(event.payload["ends"])
                if "forward" in script(event):
                    stream_ring.publish(db, event.payload["forward"], event.payload)
                end = time.monotonic() + seconds_of(event)
                while time.monotonic() < end and not event.cancelled:
                    time.sleep(0.002)
                conclude(event)

    async def asynchronous(given, db=None):
        with logged(consumer, given) as events:
            for event in events:
                if db:
                    await db.execute(EFFECT, [event.key, event.payload["n"]])
                if "ends" in script(event) and event.attempt == 1:
                    await db.execute(event.payload["ends"])
                if "forward" in script(event):
                    await aio.publish(db, event.payload["forward"], event.payload)
                await asyncio.sleep(seconds_of(event))
                conclude(event)

    return asynchronous if is_async else blocking


def run(it):
    say("ready")
    asyncio.run(it.run_async()) if is_async else it.run()


def worker():
    seconds = {f"{name}_seconds": options[name] for name in ("lease", "grace", "timeout") if name in options}
    it = stream_ring.Worker(nodes=nodes, on_error=on_error, **seconds)
    for handler in options["handlers"]:
        (it.handle_batches if "size" in handler else it.handle)(**handler)(function_for(handler["consumer"]))
    run(it)


def reader():
    async def read():
        async for event in it:
            say("event", **shown(event))

    it = stream_ring.Reader(
        options["stream"], database=nodes[0], keys=options.get("keys"), headers=options.get("headers"), on_error=on_error,
        after=datetime.fromisoformat(options["since"]) if "since" in options else options.get("after"),
        on_gap=(lambda gap: say("gap", sqlstate=gap.sqlstate, missed=getattr(gap, "missed", None))) if options.get("skip") else None)
    signal.signal(signal.SIGTERM, lambda *_: it.stop())
    say("ready")
    try:
        if is_async:
            asyncio.run(read())
        else:
            for event in it:
                say("event", **shown(event))
    except Exception as error:
        on_error(error, "raised")
    say("position", position=it.position)


def mirror():
    def upsert(table, key, row):
        if row.get("v") == "poison":
            raise ValueError("poison \0")
        if row.get("v") == "stall" and "brisk" not in options:
            say("stalled")
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(options.get("slow", 0))
        say("upsert", table=table, key=key, row=row)

    def flush():
        options["unflushable"] = options.get("unflushable", 0) - 1
        if options["unflushable"] >= 0:
            raise ValueError("no flush")
        say("flush")

    def adapted(function):
        async def asynchronous(*args):
            function(*args)

        return asynchronous if is_async else function

    run(stream_ring.Mirror(
        options["stream"], options["consumer"], database=nodes[0], tables=options.get("tables"), on_error=on_error,
        upsert=adapted(upsert), delete=adapted(lambda table, key: say("delete", table=table, key=key)),
        flush=adapted(flush)))


globals()[role]()

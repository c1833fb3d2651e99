"""The SQL interface through asyncpg, which asks the server for its parameters' types.
Prints a line per check: name, got, expected."""

import asyncio
import json
from datetime import datetime, timedelta, timezone

import asyncpg

EVENT = json.dumps({"name": 'é "quoted"', "list": [1, None]})


def check(name, got, expected):
    print(name, ascii(got), ascii(expected), sep="\t")


async def main():
    conn = await asyncpg.connect()

    async def rows(sql, *params):
        """The rows, or the error's SQLSTATE."""
        try:
            return [tuple(row) for row in await conn.fetch(sql, *params)]
        except asyncpg.PostgresError as error:
            return error.sqlstate

    await rows("SELECT stream_ring.create_stream($1, retention_seconds => $2, max_bytes => $3, max_events => $4,"
               " max_delivery_seconds => $5, dedupe_ids => $6)", "jobs", 3600, 2**32, 10**6, 1.5, 100)
    settings = "SELECT retention_seconds, max_bytes, max_events, max_delivery_seconds FROM stream_ring.streams WHERE stream = $1"
    check("create_stream", await rows(settings, "jobs"), [(3600.0, 2**32, 10**6, 1.5)])
    await rows("SELECT stream_ring.alter_stream($1, $2::interval, $3::text, $4)", "jobs", timedelta(minutes=90), "64MB", None)
    check("a timedelta, a size with its unit, and None", await rows(settings, "jobs"), [(5400.0, 2**26, 10**6, 1.5)])

    await rows("SELECT stream_ring.create_consumer('jobs', 'solo')")
    await rows("SELECT stream_ring.create_consumer('jobs', 'team', partitions => $1, max_attempts => $2,"
               " backoff_seconds => $3, hold_bytes => $4)", 1, 5, 0.5, 2**20)
    check("create_consumer", await rows("SELECT partitions, max_attempts, backoff_seconds, hold_bytes"
                                        " FROM stream_ring.consumers WHERE consumer = 'team'"), [(1, 5, 0.5, 2**20)])
    check("wait times out", await rows("SELECT stream_ring.wait($1, $2, $3)", "jobs", 0, 0.01), [(False,)])

    await rows("SELECT stream_ring.publish($1, $2, $3, $4, $5)", "jobs", EVENT, "a", "id", '{"tenant": 7}')
    check("publish_batch", await rows("SELECT stream_ring.publish_batch($1, $2, $3)", "jobs", "[2, 3]", '["b", 7]'), [(2,)])
    check("read", await rows("SELECT seq, key, payload, headers FROM stream_ring.read($1, $2, $3, $4, wait_seconds => $5)",
                             "jobs", 0, 2, 2**20, 1), [(1, "a", EVENT, '{"tenant": 7}'), (2, "b", "2", None)])
    check("read since, with a filter",
          await rows("SELECT seq FROM stream_ring.read($1, since => $2, keys => $3, headers => $4)",
                     "jobs", datetime(2020, 1, 1, tzinfo=timezone.utc), '["a", "b"]', '{"tenant": 7}'), [(1,)])
    check("wait_for", await rows("SELECT stream_ring.wait_for($1, $2, $3)", "jobs", "solo", 5), [(True,)])
    check("consume", await rows("SELECT seq FROM stream_ring.consume($1, $2, $3, auto_ack => $4)", "jobs", "solo", 2, True), [(1,), (2,)])

    claim = "SELECT lease, attempt, seq FROM stream_ring.claim('jobs', 'team', $1, $2)"
    [(lease, _, seq)] = await rows(claim, 1, 600)
    await rows("SELECT stream_ring.extend_lease('jobs', 'team', $1, $2)", lease, 60.5)
    await rows("SELECT stream_ring.nack('jobs', 'team', $1, $2, $3, $4)", lease, 0, "failed", seq)
    check("SR005", await rows("SELECT stream_ring.ack_lease('jobs', 'team', $1)", lease), "SR005")
    check("claim after nack", [row[1:] for row in await rows(claim, 1, 600)], [(2, 1)])

    await rows("SELECT stream_ring.create_stream('hooks'), stream_ring.create_stream('dead')")
    await rows("SELECT stream_ring.create_consumer('hooks', 'w', partitions => 1, dead_letter => 'dead')")
    await rows("SELECT stream_ring.publish_batch('hooks', $1, $2)", "[1, 2, 3, 4, 5, 6]", "[1, 2, 3, 4, 5, 5]")
    [(lease,)] = await rows("SELECT lease FROM stream_ring.claim('hooks', 'w', 1, worker => $1)", "me")
    check("claim with a lease", await rows("SELECT seq FROM stream_ring.claim('hooks', 'w', lease => $1, max_per_key => $2)", lease, 1),
          [(2,), (3,), (4,), (5,)])
    check("ack_events", await rows("SELECT stream_ring.ack_events('hooks', 'w', $1, $2)", lease, [1, 2]), [(2,)])
    check("nack_event", await rows("SELECT stream_ring.nack_event('hooks', 'w', $1, $2, $3, $4, $5)", lease, 3, "failed", 0.5, True),
          [(None,)])
    check("snooze_event", await rows("SELECT stream_ring.snooze_event('hooks', 'w', $1, $2, $3)", lease, 4, 3600), [(None,)])
    check("leased", await rows("SELECT seq, key, payload FROM stream_ring.leased('hooks', 'w', $1)", lease), [(5, "5", "5")])
    check("snooze_key", await rows("SELECT stream_ring.snooze_key('hooks', 'w', $1, $2)", "6", 3600), [(None,)])
    check("held", await rows("SELECT seq, payload FROM stream_ring.held('hooks', 'w', $1)", "4"), [(4, "4")])
    check("skip_key", await rows("SELECT stream_ring.skip_key('hooks', 'w', $1)", "4"), [(1,)])
    check("redrive by key", await rows("SELECT stream_ring.redrive('hooks', 'w', key => $1)", "3"), [(1,)])

    await conn.executemany("SELECT stream_ring.publish('jobs', $1)", [("4",), ("5",)])
    await conn.copy_records_to_table("jobs", schema_name="streams", columns=["payload"], records=[("6",)])
    check("executemany and COPY", await rows("SELECT payloads FROM stream_ring.read_batch($1, $2, $3)", "jobs", 3, 10), [("[4,5,6]",)])

    await rows("SELECT stream_ring.create_stream('blobs', payload_type => 'bytea')")
    await rows("SELECT stream_ring.publish_bytea($1, $2)", "blobs", bytes(range(256)))
    check("bytes", await rows("SELECT payload FROM stream_ring.read_bytea('blobs')"), [(bytes(range(256)),)])

    # No function has an argument that the driver would take for a string when it is a number.
    for name, types in await rows("""
            SELECT proname, ARRAY(SELECT unnest(proargtypes)::regtype::text) FROM pg_proc
            WHERE pronamespace = 'stream_ring'::regnamespace AND prokind = 'f' AND oidvectortypes(proargtypes) ~ '_arg\\M' ORDER BY 1"""):
        marks = ", ".join(f"${n + 1}" for n in range(len(types)))
        statement = await conn.prepare(f"SELECT stream_ring.{name}({marks})")
        check(f"{name} takes numbers",
              [p.name for p, t in zip(statement.get_parameters(), types) if t.endswith("_arg")],
              ["float8" if "seconds" in t else "int8" for t in types if t.endswith("_arg")])

    await rows("CREATE TYPE public.count_arg AS ENUM ('few')")
    check("another type of that name is left alone", await rows("SELECT $1::public.count_arg", "few"), [("few",)])
    async with conn.transaction():
        await rows("SELECT 1 / 0")
        check("a failed transaction still answers", await rows(claim, 1, 1), "25P02")


asyncio.run(main())

"""The SQL interface through psycopg 3.  Prints a line per check: name, got, expected."""

from datetime import datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import psycopg
from psycopg.types.json import Json, Jsonb

ID = UUID("0b7e1c5e-3f43-4a55-9a0f-6d1f0e7c2a11")
BIG = 2**63 - 1
EVENT = {"name": 'é "quoted" \\ {a,b}', "list": [1, None]}
BYTES = bytes(range(256))

conn = psycopg.connect(autocommit=True)


def rows(sql, *params):
    """The rows, or the error's SQLSTATE."""
    try:
        return conn.execute(sql, params or None).fetchall()
    except psycopg.Error as error:
        return error.sqlstate or type(error).__name__


def check(name, got, expected):
    print(name, ascii(got), ascii(expected), sep="\t")


def publishes(name, stream, call, params, expected):
    [(position,)] = rows("SELECT stream_ring.last_seq(%s)", stream)
    result = rows("SELECT stream_ring." + call, stream, *params)
    read = "read" if stream == "json" else "read_" + stream
    if not isinstance(result, str):
        result = rows(f"SELECT key, payload FROM stream_ring.{read}(%s, %s)", stream, position)
    check(name, result, expected)


for kind in "json", "text", "bytea":
    rows("SELECT stream_ring.create_stream(%s, retention_seconds => %s, max_bytes => %s,"
         " payload_type => %s, durable => %s, dedupe_ids => %s)", kind, 3600, 2**32, kind, True, 100)
check("create_stream", rows("SELECT count(*) FROM stream_ring.streams WHERE max_bytes = %s", 2**32), [(3,)])

one = "publish(%s, %s, %s, %s)"
publishes("Json", "json", "publish(%s, %s)", [Json(EVENT)], [(None, EVENT)])
publishes("Jsonb", "json", one, [Jsonb([1]), None, None], [(None, [1])])
publishes("JSON in a str", "json", one, ['{"a": 1}', None, None], [(None, {"a": 1})])
publishes("a bare dict", "json", one, [EVENT, None, None], "ProgrammingError")
for label in "é", 7, 70000, BIG, 2**70, 1.5, Decimal("2.50"), ID:
    publishes(f"key and id {label!a}", "json", one, [Json(1), label, label], [(str(label), 1)])
    publishes(f"id {label!a} again, as a str", "json", one, [Json(2), None, str(label)], [])
publishes("an id alone", "json", "publish(%s, %s, dedupe_id => %s)", [Json(1), 8], [(None, 1)])
publishes("text", "text", one, ["é\\", "k", None], [("k", "é\\")])
publishes("bytes", "bytea", one, [BYTES, 1, None], [("1", BYTES)])
publishes("publish_bytea", "bytea", "publish_bytea(%s, %s, %s, %s)", [BYTES, ID, 1], [(str(ID), BYTES)])

batch = "publish_batch(%s, %s, %s, %s)"
publishes("a Json list", "json", batch, [Json([EVENT, 2]), ["a", None], [101, 102]], [("a", EVENT), (None, 2)])
publishes("a list of Json", "json", batch, [[Json(EVENT), Json([2])], [1, BIG], [102, 103]], [(str(BIG), [2])])
publishes("a list of Jsonb", "json", batch, [[Jsonb(1)], [ID], [UUID(int=1)]], [(str(ID), 1)])
publishes("a list of JSON in strs", "json", batch, [['{"a": "\\""}'], [None], None], [(None, {"a": '"'})])
publishes("a list of strs", "text", batch, [["", "NULL", "a,b"], None, None], [(None, ""), (None, "NULL"), (None, "a,b")])
publishes("a list of bytes", "bytea", batch, [[BYTES, b""], None, None], [(None, BYTES), (None, b"")])
publishes("an empty list", "json", batch, [[], [], []], [])
publishes("a None payload", "json", one, [None, None, None], "22004")
publishes("invalid JSON", "json", one, ["{", None, None], "22P02")

rows("SELECT stream_ring.create_stream('jobs', max_events => %s, on_full => %s)", 3, "reject")
rows("SELECT stream_ring.create_consumer('jobs', %s)", "solo")
rows("SELECT stream_ring.create_consumer('jobs', %s, partitions => %s, max_attempts => %s)", "team", 4, 5)
check("wait times out", rows("SELECT stream_ring.wait(%s, %s, %s)", "jobs", None, 0.01), [(False,)])
check("publish_batch counts", rows("SELECT stream_ring.publish_batch('jobs', %s, %s)", Json([1, 2, 3]), [9, 9, 9]), [(3,)])
check("SR003", rows("SELECT stream_ring.publish('jobs', %s)", Json(4)), "SR003")
check("wait", rows("SELECT stream_ring.wait(%s, %s, %s)", "jobs", 2, 5), [(True,)])
check("wait_ready", rows("SELECT stream_ring.wait_ready(%s, %s)", ["jobs", "text"], [3, None]), [(["text"],)])
check("read since", rows("SELECT seq, missed FROM stream_ring.read(%s, max_events => %s, since => %s)",
                         "jobs", 1, datetime(2020, 1, 1, tzinfo=timezone.utc)), [(1, 0)])
check("read_batch", rows("SELECT * FROM stream_ring.read_batch(%s, %s)", "jobs", 1), [(3, 2, 0, [2, 3])])
check("binary results", conn.execute("SELECT seq, key, payload FROM stream_ring.read('jobs', 2)", binary=True).fetchall(),
      [(3, "9", 3)])
check("SR002", rows("SELECT * FROM stream_ring.read(%s, %s)", "jobs", BIG), "SR002")

consume = "SELECT seq FROM stream_ring.consume(%s, %s, %s)"
check("consume", rows(consume, "jobs", "solo", 2), [(1,), (2,)])
check("ack of None", rows("SELECT stream_ring.ack(%s, %s, %s)", "jobs", "solo", None), [("",)])
rows("SELECT stream_ring.ack(%s, %s, %s)", "jobs", "solo", 2)
check("ack", rows(consume, "jobs", "solo", 2), [(3,)])

claim = "SELECT lease, attempt, seq FROM stream_ring.claim('jobs', 'team', %s, %s)"
[(lease, _, _)] = rows(claim, 1, 600)
rows("SELECT stream_ring.nack('jobs', 'team', %s, %s, %s)", lease, 0, "failed")
check("SR005", rows("SELECT stream_ring.ack_lease('jobs', 'team', %s)", lease), "SR005")
[(lease, attempt, seq)] = rows(claim, 1, 600.5)
check("claim after nack", (attempt, seq), (2, 1))
rows("SELECT stream_ring.ack_lease('jobs', 'team', %s, %s)", lease, seq)
check("ack_lease", [seq for _, _, seq in rows(claim, 10, 600)], [2, 3])

rows("SELECT stream_ring.create_stream('hooks'), stream_ring.create_stream('dead')")
rows("SELECT stream_ring.create_consumer('hooks', 'w', partitions => 1, dead_letter => 'dead')")
rows("SELECT stream_ring.publish_batch('hooks', %s, %s)", Json([1, 2, 3, 4, 5, 6]), [1, 2, 3, 4, 5, 5])
[(lease,)] = rows("SELECT lease FROM stream_ring.claim('hooks', 'w', 1, worker => %s)", "me")
check("claim with a lease", rows("SELECT seq FROM stream_ring.claim('hooks', 'w', lease => %s, max_per_key => %s)", lease, 1),
      [(2,), (3,), (4,), (5,)])
check("ack_events", rows("SELECT stream_ring.ack_events('hooks', 'w', %s, %s)", lease, [1, 2]), [(2,)])
check("ack_events of none", rows("SELECT stream_ring.ack_events('hooks', 'w', %s, %s)", lease, []), [(0,)])
check("nack_event", rows("SELECT stream_ring.nack_event('hooks', 'w', %s, %s, %s, %s, %s)", lease, 3, "failed", 0.5, True), [("",)])
check("snooze_event", rows("SELECT stream_ring.snooze_event('hooks', 'w', %s, %s, %s)", lease, 4, timedelta(hours=1)), [("",)])
check("leased", rows("SELECT seq, key, payload FROM stream_ring.leased('hooks', 'w', %s)", lease), [(5, "5", 5)])
check("snooze_key", rows("SELECT stream_ring.snooze_key('hooks', 'w', %s, %s)", 6, 3600), [("",)])
for key in "4", 4:
    check(f"held by the key {key!r}", rows("SELECT seq, payload FROM stream_ring.held('hooks', 'w', %s)", key), [(4, 4)])
check("skip_key", rows("SELECT stream_ring.skip_key('hooks', 'w', %s)", 4), [(1,)])
for key in "3", 4:
    check(f"redrive by the key {key!r}", rows("SELECT stream_ring.redrive('hooks', 'w', key => %s)", key), [(1,)])

rows("SELECT stream_ring.trim_stream(%s, %s)", "text", 1)
check("SR001", rows("SELECT * FROM stream_ring.read_text(%s, %s)", "text", 0), "SR001")

[(position,)] = rows("SELECT stream_ring.last_seq('json')")
conn.cursor().executemany("SELECT stream_ring.publish('json', %s, %s)", [(Json(n), n) for n in range(20)])
with conn.cursor().copy("COPY streams.json (key, payload) FROM STDIN") as copy:
    copy.write_row((20, Json(20)))
check("executemany and COPY", rows("SELECT key, payload FROM stream_ring.read('json', %s)", position),
      [(str(n), n) for n in range(21)])

rows("SELECT stream_ring.create_stream('tagged', compression => %s)", "none")
A, B = {"tenant": "7"}, {"tenant": 'é "8"'}
for name, call, params, expected in [
    ("Jsonb", "publish", [Json(1), "a", Jsonb(A)], [A]),
    ("Json", "publish", [Json(1), 7, Json(B)], [B]),
    ("a str", "publish", ["1", None, '{"tenant": "7"}'], [A]),
    ("None", "publish", [Json(1), None, None], [None]),
    ("one for a batch", "publish_batch", [Json([1, 2]), None, Jsonb(A)], [A, A]),
    ("a Json list", "publish_batch", [Json([1, 2]), [7, 8], Json([None, B])], [None, B]),
    ("a list of Jsonb", "publish_batch", [Json([1, 2]), ["a", "b"], [Jsonb(B), None]], [B, None]),
]:
    [(position,)] = rows("SELECT stream_ring.last_seq('tagged')")
    rows(f"SELECT stream_ring.{call}('tagged', %s, %s, headers => %s)", *params)
    check(f"headers as {name}", rows("SELECT headers FROM stream_ring.read('tagged', %s)", position), [(h,) for h in expected])

filtered = "SELECT seq FROM stream_ring.read('tagged', keys => %s, headers => %s)"
check("a filter of strs", rows(filtered, ["a", "b"], None), [(1,), (9,), (10,)])
check("a filter of ints", rows(filtered, [7], None), [(2,), (7,)])
check("a filter of Jsonb", rows(filtered, ["a"], Jsonb(A)), [(1,)])
check("a filter of Json", rows(filtered, None, Json(B)), [(2,), (8,), (9,)])
check("a filtered wait", rows("SELECT stream_ring.wait('tagged', %s, 0, keys => %s, headers => %s)", 1, ["a"], Jsonb(A)), [(False,)])
check("read_position", rows("SELECT stream_ring.read_position(%s)", "tagged"), [(10,)])
check("whole_transactions", rows("SELECT seq, txn, last_in_txn FROM stream_ring.read('tagged', 4, 1, whole_transactions => %s)", True),
      [(5, 5, False), (6, 5, True)])

for n, (duration, size, count) in enumerate([
    ("90 minutes", "64MB", "1e6"),
    (timedelta(minutes=90), 2**26, 1e6),
    (5400, float(2**26), 10**6),
    (Decimal("5400.0"), Decimal(2**26), Decimal("1E+6")),
]):
    name = f"typed{n}"
    rows("SELECT stream_ring.create_stream(%s, %s, %s, %s)", name, duration, size, count)
    rows("SELECT stream_ring.create_consumer(%s, 'c', partitions => 1, max_backoff_seconds => %s, hold_bytes => %s)",
         name, duration, size)
    rows("SELECT stream_ring.publish(%s, '1')", name)
    check(f"settings as {duration!r}, {size!r} and {count!r}",
          rows("SELECT retention_seconds, max_bytes, max_events, max_backoff_seconds, hold_bytes"
               " FROM stream_ring.streams JOIN stream_ring.consumers USING (stream) WHERE stream = %s", name),
          [(5400.0, 2**26, 10**6, 5400.0, 2**26)])
    check("and as the limits of calls",
          rows("SELECT r.seq, c.seq FROM stream_ring.read(%s, 0, %s, %s) r, stream_ring.claim(%s, 'c', %s, %s) c",
               name, count, size, name, count, duration), [(1, 1)])

"""Keeps tables of a second database in step, a whole transaction at a time.

    python3 mirror.py 'dbname=shop' 'dbname=reports' changes

In the source, capture each table with exact_text => true, and create the
stream's consumer "mirror".  In the target, create each table with its primary
key and one more column, mirrored_seq bigint.  Then start this, and CALL
stream_ring.backfill for each table.  It holds a transaction in memory, and
takes those of up to 1 GB.
"""

import json
import sys
import threading

import psycopg
from psycopg.sql import SQL, Identifier, Literal

SOURCE, TARGET, STREAM = sys.argv[1:]
source = psycopg.connect(SOURCE, autocommit=True)
target = psycopg.connect(TARGET, autocommit=True)


def start_backfill(table):
    """A backfill waits for this consumer, so it needs a connection of its own."""

    def call():
        with psycopg.connect(SOURCE, autocommit=True) as conn:
            # One that is under way may have begun before the loss, so it is replaced.
            while True:
                try:
                    conn.execute("CALL stream_ring.backfill(%s, %s, restart => true)", [table, STREAM])
                    return
                except psycopg.errors.ObjectInUse:
                    conn.execute(
                        """SELECT pg_cancel_backend(backfill_pid), pg_sleep(0.1) FROM stream_ring.captures
                           WHERE stream = %s AND table_name = %s""", [STREAM, table])
                except psycopg.errors.QueryCanceled:
                    return

    threading.Thread(target=call, daemon=True).start()


def columns_of(table):
    """Each column's name, with its type and whether it is in the primary key."""
    return {name: (kind, in_key) for name, kind, in_key in target.execute(
        """SELECT attname, format_type(atttypid, atttypmod), attnum = ANY (conkey)
           FROM pg_attribute JOIN pg_constraint ON conrelid = attrelid AND contype = 'p'
           WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped AND attname <> 'mirrored_seq'
           ORDER BY array_position(conkey, attnum)""",
        [table.as_string(target)])}


def joined(parts):
    return SQL(", ").join(parts)


def change_row(table, key, seq, event):
    names = joined(map(Identifier, key))
    if event["op"] == "DELETE":
        if "old" in event:
            values = [event["old"][name] for name in key]
        else:  # it has been erased, and only its key is left
            values = [event["key"]] if len(key) == 1 else json.loads(event["key"], parse_float=str)
        target.execute(SQL("DELETE FROM {} WHERE ({}) = ({})").format(table, names, joined(map(Literal, values))))
        return
    row = {**event["new"], "mirrored_seq": seq}
    target.execute(SQL("INSERT INTO {} ({}) VALUES ({}) ON CONFLICT ({}) DO UPDATE SET {}").format(
        table, joined(map(Identifier, row)), joined(map(Literal, row.values())), names,
        joined(SQL("{0} = excluded.{0}").format(Identifier(name)) for name in row)))


def alter(table, event):
    """A backfill follows any change of type that has rewritten the values."""
    def run(command, *parts):
        target.execute(SQL("ALTER TABLE {} " + command).format(table, *parts))

    if "renamed_from" in event:
        old = Identifier(event["renamed_from"]["table"])
        if old != table:
            target.execute(SQL("ALTER TABLE {} RENAME TO {}").format(old, table))
    for old, new in event.get("renamed_columns", {}).items():
        run("RENAME {} TO {}", Identifier(old), Identifier(new))
    present = columns_of(table)
    for column in event["columns"]:
        name, kind = Identifier(column["name"]), SQL(column["type"])
        old_kind, in_key = present.pop(column["name"], (None, False))
        if old_kind is None:
            run("ADD {} {}", name, kind)
        elif old_kind != column["type"]:
            value = SQL("NULL") if event.get("rows_changed", True) and not in_key else name
            run("ALTER {} TYPE {} USING {}::text::{}", name, kind, value, kind)
    for name in present:
        run("DROP {}", Identifier(name))


def apply(seq, event, keys):
    table, op = Identifier(event["table"]), event["op"]
    if op in ("INSERT", "UPDATE", "DELETE", "READ"):
        if event["table"] not in keys:
            keys[event["table"]] = [name for name, (_, in_key) in columns_of(table).items() if in_key]
        change_row(table, keys[event["table"]], seq, event)
    elif op == "TRUNCATE":
        target.execute(SQL("DELETE FROM {} WHERE {}").format(table, SQL(event.get("condition", "true"))))
    elif op == "ALTER":
        keys.clear()
        alter(table, event)
    elif op == "BACKFILL_START" and "condition" not in event:
        keys.clear()
        alter(table, event)
        target.execute("DELETE FROM mirror_lost WHERE name = %s", [event["table"]])
        target.execute("INSERT INTO mirror_backfills VALUES (%s, %s)", [event["table"], seq])
    elif op == "BACKFILL_END" and "condition" not in event:
        # The rows that no event has named since the start mark are gone from the source.
        target.execute(SQL("""WITH began AS (DELETE FROM mirror_backfills WHERE name = {} RETURNING seq)
                              DELETE FROM {} WHERE mirrored_seq < (SELECT max(seq) FROM began)""")
                       .format(Literal(event["table"]), table))


def captures():
    """Each captured table's full name, its own name, and whether the source says that it needs a backfill."""
    return source.execute(
        """SELECT table_name, (parse_ident(table_name))[2],
                  backfill_pid IS NULL AND (needs_backfill OR backfill_state = 'interrupted')
           FROM stream_ring.captures WHERE stream = %s AND state = 'capturing' """, [STREAM]).fetchall()


def lost_tables():
    return {name for (name,) in target.execute("TABLE mirror_lost")}


def note_loss():
    """What was lost may have been a migration, so a table's events mean nothing until its next start mark."""
    for _, name, _ in captures():
        target.execute("INSERT INTO mirror_lost VALUES (%s) ON CONFLICT DO NOTHING", [name])


def backfill(after_loss):
    lost = lost_tables() if after_loss else set()
    for table, name, needed in captures():
        if needed or name in lost:
            start_backfill(table)


def with_erased(rows):
    """Each seq with its event.  An erased DELETE is as good as any, and stands for its row's earlier
    erased events.  Any other erased event is a loss, and becomes None."""
    events, deleted = [], set()
    for seq, key, event, headers in reversed(rows):
        if event is None and key is not None and headers is not None:
            if headers["op"] == "DELETE":
                event = {**headers, "key": key}
                deleted.add((headers["table"], key))
            elif (headers["table"], key) in deleted:
                continue
        events.append((seq, event))
    return events[::-1]


def apply_batch(events):
    """The position commits with the rows, so a batch that comes again is passed over."""
    keys = {}
    with target.transaction():
        done = target.execute("SELECT seq FROM mirror_position FOR UPDATE").fetchone()[0]
        lost = lost_tables()
        for seq, event in events:
            if seq <= done:
                continue
            if event is None:  # it has been erased
                note_loss()
                lost = lost_tables()
            elif event["op"] == "BACKFILL_START":
                apply(seq, event, keys)
                lost = lost_tables()
            elif event["table"] not in lost:
                apply(seq, event, keys)
        target.execute("UPDATE mirror_position SET seq = greatest(seq, %s)", [events[-1][0]])


target.execute("""CREATE TABLE IF NOT EXISTS mirror_position AS SELECT 0::bigint AS seq;
                  CREATE TABLE IF NOT EXISTS mirror_backfills (name text, seq bigint);
                  CREATE TABLE IF NOT EXISTS mirror_lost (name text PRIMARY KEY)""")
backfill(after_loss=True)
while True:
    source.execute("SELECT stream_ring.wait_for(%s, 'mirror')", [STREAM])
    try:
        batch = with_erased(source.execute(
            """SELECT seq, key, payload, headers
               FROM stream_ring.consume(%s, 'mirror', max_bytes => 1073741824, whole_transactions => true)""",
            [STREAM],
        ).fetchall())
    except psycopg.Error as error:
        if error.sqlstate != "SR001":
            raise
        note_loss()
        source.execute("SELECT stream_ring.skip_gap(%s, 'mirror')", [STREAM])
        backfill(after_loss=True)
        continue
    if batch:
        apply_batch(batch)
        source.execute("SELECT stream_ring.ack(%s, 'mirror', %s)", [STREAM, batch[-1][0]])
        erased = any(event is None for _, event in batch)
        if erased or any(event.get("rows_changed") for _, event in batch):
            backfill(after_loss=erased)

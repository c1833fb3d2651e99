"""Keeps a full-text index in SQLite of all the tables that are captured into the stream "changes".

Run it with PGHOST, PGUSER and the like set:  python3 search.py index.db
Search it with:  SELECT source, key FROM rows JOIN words ON words.rowid = rows.id WHERE words MATCH 'tea'
"""

import sqlite3
import sys
from typing import Any

from stream_ring import Mirror

index = sqlite3.connect(sys.argv[1])
index.executescript("""
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS rows (id INTEGER PRIMARY KEY, source TEXT, key TEXT, UNIQUE (source, key));
    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(text)""")


def delete(table: str, key: str) -> None:
    index.execute("DELETE FROM words WHERE rowid = (SELECT id FROM rows WHERE source = ? AND key = ?)", [table, key])
    index.execute("DELETE FROM rows WHERE source = ? AND key = ?", [table, key])


def upsert(table: str, key: str, row: dict[str, Any]) -> None:
    delete(table, key)
    place = index.execute("INSERT INTO rows (source, key) VALUES (?, ?)", [table, key]).lastrowid
    index.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", [place, " ".join(v for v in row.values() if isinstance(v, str))])


Mirror("changes", "search", upsert=upsert, delete=delete, flush=index.commit).run()

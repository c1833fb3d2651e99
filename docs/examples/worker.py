"""Prints each event of the stream "emails", at least once.

Run it with PGHOST, PGUSER and the like set:  python3 worker.py
"""

import json

import psycopg


def send(seq, payload):
    print(seq, json.dumps(payload), flush=True)


with psycopg.connect(autocommit=True) as conn:
    while True:
        conn.execute("SELECT stream_ring.wait_for('emails', 'mailer')")
        with conn.transaction():
            for seq, payload in conn.execute(
                "SELECT seq, payload FROM stream_ring.consume('emails', 'mailer', auto_ack => true)"
            ):
                send(seq, payload)

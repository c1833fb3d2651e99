"""Posts each event of the stream "webhooks" to its tenant's URL, at least once
and in order for each tenant.  A tenant whose endpoint is down delays only itself.

Run any number of copies, with PGHOST, PGUSER and the like set:  python3 webhooks.py
"""

import http.client
import urllib.request

import psycopg

TIMEOUT_SECONDS = 5
BATCH_EVENTS = 20

CLAIM = """
    SELECT c.lease, c.seq, c.payload, e.url
    FROM stream_ring.claim_text('webhooks', 'sender', %s, %s) c
         LEFT JOIN endpoints e ON e.tenant = c.key
    ORDER BY c.seq"""


def post(url, seq, payload):
    if url is None:
        raise ValueError("the tenant has no endpoint")
    headers = {"Content-Type": "application/json", "Idempotency-Key": str(seq)}
    request = urllib.request.Request(url, payload.encode(), headers)
    urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS).close()


def send(conn, events):
    for lease, seq, payload, url in events:
        try:
            post(url, seq, payload)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # Those before it are acknowledged, and those after it come back at once.
            conn.execute(
                "SELECT stream_ring.nack('webhooks', 'sender', %s, error => %s, seq => %s)",
                (lease, str(error), seq),
            )
            return
    conn.execute("SELECT stream_ring.ack_lease('webhooks', 'sender', %s)", (lease,))


with psycopg.connect(autocommit=True) as conn:
    while True:
        events = conn.execute(CLAIM, (BATCH_EVENTS, 2 * BATCH_EVENTS * TIMEOUT_SECONDS)).fetchall()
        if not events:
            conn.execute("SELECT stream_ring.wait_for('webhooks', 'sender')")
            continue
        try:
            send(conn, events)
        except psycopg.Error as error:
            if error.sqlstate != "SR005":  # the lease ran out, and another worker has the events
                raise

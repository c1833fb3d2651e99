"""Posts each event of the stream "webhooks" to its tenant's URL, signed, at least once, and in order for each tenant.

Run it with PGHOST, PGUSER and the like set:  python3 webhooks.py
It needs aiohttp and psycopg_pool.  If tenants choose their URLs, set HTTP_PROXY and
HTTPS_PROXY to a proxy that keeps them out of your own network.
"""

import asyncio
import base64
import hmac
import time
from datetime import datetime, timedelta, timezone
from email.utils import parsedate_to_datetime

import aiohttp
from psycopg_pool import AsyncConnectionPool
from stream_ring import Event, GiveUp, Snooze, Worker

TIMEOUT = aiohttp.ClientTimeout(total=15)
PATIENCE = timedelta(days=1)  # after that, Retry-After is a failure like any other


def signed_headers(event: Event, body: bytes, secret: str) -> dict[str, str]:
    """As in the Standard Webhooks specification."""
    timestamp = str(int(time.time()))
    digest = hmac.digest(secret.encode(), f"{event.seq}.{timestamp}.".encode() + body, "sha256")
    return {"content-type": "application/json", "webhook-id": str(event.seq), "webhook-timestamp": timestamp,
            "webhook-signature": "v1," + base64.b64encode(digest).decode()}


def retry_after(header: str) -> float:
    """It has seconds or a date.  Anything else raises, which is a failure of the event."""
    seconds = int(header) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    return max(1, min(seconds, PATIENCE.total_seconds()))


async def main() -> None:
    worker = Worker()
    async with AsyncConnectionPool(min_size=2, kwargs={"autocommit": True}, open=False) as pool, aiohttp.ClientSession(
            timeout=TIMEOUT, connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), trust_env=True) as http:

        @worker.handle("webhooks", "sender", concurrency=256)
        async def send(event: Event) -> None:
            async with pool.connection() as db:
                endpoint = await (await db.execute("SELECT url, secret FROM endpoints WHERE tenant = %s", [event.key])).fetchone()
            if endpoint is None:
                raise GiveUp("the tenant has no endpoint")
            url, secret = endpoint
            body = (event.text or "").encode()
            async with http.post(url, data=body, headers=signed_headers(event, body, secret), allow_redirects=False) as reply:
                if 200 <= reply.status < 300:
                    return
                if "retry-after" in reply.headers and datetime.now(timezone.utc) - event.published_at < PATIENCE:
                    raise Snooze(retry_after(reply.headers["retry-after"]))
                raise (GiveUp if reply.status == 410 else RuntimeError)(f"HTTP {reply.status} {reply.reason}")

        await worker.run_async()


asyncio.run(main())

"""One trial of a job runner for Python, as in jobs.js: python3 jobs.py TRIAL.  Prints its figure."""

import asyncio
import itertools
import os
import random
import subprocess
import sys
import threading
import time

import psycopg
from stream_ring import Message, Worker, aio, publish, publish_batch

KEYS = int(os.environ.get("KEYS", 2000))
db = psycopg.connect(autocommit=True)


def order(n):
    return {"id": n, "customer": f"customer-{n % (KEYS or 1)}", "status": "paid", "total": n % 9973 / 100, "currency": "EUR",
            "items": [{"product": f"product-{n % 313}", "quantity": 1 + n % 3}], "note": f"order number {n} " * 4, "at": 1.8e9 + n}


def finish(figure):
    print(round(figure), file=sys.__stdout__, flush=True)
    os._exit(0)


def drain(jobs, left):
    """Returns the function to call with each job."""
    began, seen, last = time.monotonic(), itertools.count(1), threading.Event()

    def watch():
        last.wait()
        while left() > 0:
            time.sleep(0.002)
        finish(jobs / (time.monotonic() - began))

    threading.Thread(target=watch).start()
    return lambda payload: next(seen) == jobs and last.set()


def new_stream():
    db.execute("""SET client_min_messages = warning; SELECT stream_ring.drop_stream('jobs', true);
                  SELECT stream_ring.create_stream('jobs', on_full => 'reject');
                  SELECT stream_ring.create_consumer('jobs', 'runner', partitions => 8)""")


def ours(is_async, jobs=200_000):
    new_stream()
    for first in range(0, jobs, 1000):
        publish_batch(db, "jobs", [Message(order(n), n % KEYS if KEYS else None) for n in range(first, first + 1000)])
    job = drain(jobs, lambda: db.execute("SELECT lag_events FROM stream_ring.delivery_age").fetchone()[0])

    async def task(event):
        job(event.payload)

    worker = Worker()
    worker.handle("jobs", "runner", concurrency=20)(task if is_async else lambda event: job(event.payload))
    worker.run()


def celery(jobs=4000):
    """Celery acknowledges after the job, as the library does, and stores no result."""
    import redis
    from celery import Celery

    path = os.environ["BENCH_REDIS_FSYNC_UNIX"]
    broker = redis.Redis(unix_socket_path=path)
    broker.flushall()
    app = Celery(broker=f"redis+socket://{path}")
    app.conf.update(task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=0, worker_enable_remote_control=False)
    counter = []

    @app.task(name="job")
    def task(payload):
        if not counter:  # its start takes a second, which is not timed
            counter.append(drain(jobs, lambda: broker.llen("celery") + broker.hlen("unacked")))
        counter[0](payload)

    for n in range(jobs):
        task.delay(order(n))
    app.worker_main(["--quiet", "worker", "--pool=solo", "--loglevel=error", "--without-gossip", "--without-mingle", "--without-heartbeat"])


def latency():
    new_stream()
    worker, waits, started = Worker(), [], []
    worker.handle("jobs", "runner", concurrency=10)(lambda event: started.append(time.monotonic()))
    threading.Thread(target=worker.run).start()
    time.sleep(1)
    for n in range(1000):
        publish(db, "jobs", order(n), key=n)
        committed = time.monotonic()
        while len(started) <= n:
            time.sleep(0.003)
        waits.append(started[n] - committed)
    finish(1e6 * sorted(waits)[len(waits) // 2])


async def webhooks(seconds=40):
    """docs/examples/webhooks.py with 2,000 tenants, at 70 events a second.  20 endpoints fail, 10 hang, 20 take 10 s and 20
    answer 429.  One more tenant has a tenth of the events, and a burst of 2,000.  Prints the others' 99th percentile, in ms."""
    from aiohttp import web

    waits, sent = [], 0

    async def answer(request):
        tenant, wait = int(request.match_info["tenant"]), time.monotonic() - float(await request.text())
        if tenant > 70:
            waits.append(wait)
        await asyncio.sleep(1000 if 20 <= tenant < 30 else 10 if 30 <= tenant < 50 else 0)
        if 50 <= tenant < 70:
            return web.Response(status=429, headers={"Retry-After": "5"})
        return web.Response(status=500 if tenant < 20 else 204)

    app = web.Application()
    app.router.add_post("/{tenant}", answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    db.execute(f"""
        SET client_min_messages = warning; DROP TABLE IF EXISTS endpoints; SELECT stream_ring.drop_stream('webhooks', true);
        CREATE TABLE endpoints (tenant text PRIMARY KEY, url text, secret text);
        INSERT INTO endpoints SELECT n, 'http://127.0.0.1:{runner.addresses[0][1]}/' || n, n FROM generate_series(0, 1999) n;
        SELECT stream_ring.create_stream('webhooks', on_full => 'reject');
        SELECT stream_ring.create_consumer('webhooks', 'sender', partitions => 16)""")
    sender = subprocess.Popen([sys.executable, "docs/examples/webhooks.py"], stderr=subprocess.DEVNULL,
                              env={**os.environ, "no_proxy": "127.0.0.1"})
    connection = await psycopg.AsyncConnection.connect(autocommit=True)
    await asyncio.sleep(2)
    began = time.monotonic()
    for n in range(70 * seconds):
        await asyncio.sleep(began + n / 70 - time.monotonic())
        if n == 70 * 5:
            await aio.publish_batch(connection, "webhooks", [Message(0, 70)] * 2000)
        tenant = 70 if random.random() < 0.1 else random.randrange(2000)
        sent += tenant > 70
        await aio.publish(connection, "webhooks", time.monotonic(), key=tenant)
    while len(waits) < sent and sender.poll() is None:
        await asyncio.sleep(0.1)
    sender.kill()
    db.execute("SELECT stream_ring.drop_stream('webhooks')")
    finish(1000 * sorted(waits)[sent * 99 // 100])


{"threads": lambda: ours(False), "asyncio": lambda: ours(True), "Celery": celery, "latency": latency,
 "webhooks": lambda: asyncio.run(webhooks())}[sys.argv[1]]()

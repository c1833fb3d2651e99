// One trial of a job runner for Node.js: node jobs.js TRIAL.  Prints its figure.
// A runner drains a backlog, and is timed from its start until the server has every job as done.

const { setTimeout: sleep } = require('node:timers/promises');
const { Pool } = require('pg');
const { publish, publishBatch, Worker } = require('stream-ring');

const KEYS = Number(process.env.KEYS ?? 2000);
const db = new Pool();
const order = (id) => ({ id, customer: `customer-${id % KEYS}`, status: 'paid', total: id % 9973 / 100, currency: 'EUR',
  items: [{ product: `product-${id % 313}`, quantity: 1 + id % 3 }], note: `order number ${id} `.repeat(4), at: new Date(1.8e12 + id) });
const count = async (text) => Number((await db.query(text)).rows[0].count);

async function load(jobs, add) {
  for (let first = 0; first < jobs; first += 1000) await add(Array.from({ length: 1000 }, (_, n) => order(first + n)));
}

// Resolves to jobs a second.  start is given the function to call with each job.
async function drain(jobs, start, left) {
  const began = performance.now();
  let seen = 0;
  await new Promise((resolve) => start(() => { if (++seen === jobs) resolve(); }));
  while (await left() > 0) await sleep(2);
  if (seen !== jobs) throw new Error(`${seen} of ${jobs} jobs have run`);
  return jobs / (performance.now() - began) * 1000;
}

async function newStream() {
  await db.query(`SET client_min_messages = warning; SELECT stream_ring.drop_stream('jobs', true);
    SELECT stream_ring.create_stream('jobs', on_full => 'reject'), stream_ring.create_consumer('jobs', 'runner', partitions => 8)`);
}

async function ours(jobs, concurrency, around) {
  await newStream();
  await load(jobs, (orders) => publishBatch(db, 'jobs', orders.map((payload) => ({ payload, key: KEYS > 0 ? payload.customer : null }))));
  return drain(jobs, (job) => new Worker().handle('jobs', 'runner', around(job), { concurrency }).run(),
    () => count('SELECT lag_events AS count FROM stream_ring.delivery_age'));
}

const trials = {
  stream_ring: () => ours(1000000, 100, (job) => async () => job()),

  // The share of 1,000 slots that are busy, in percent.
  async slots() {
    return 100 * 0.02 / 1000 * await ours(200000, 1000, (job) => async () => { await sleep(20); job(); });
  },

  // The median, in microseconds, from the reply to a commit to the start of the function.
  async latency() {
    await newStream();
    const waits = [];
    let start;
    new Worker().handle('jobs', 'runner', () => start(performance.now()), { concurrency: 10 }).run();
    for (let id = 0; id < 1000; id++) {
      await sleep(3);
      const started = new Promise((resolve) => { start = resolve; });
      await publish(db, 'jobs', order(id), { key: id });
      const committed = performance.now();
      waits.push(await started - committed);
    }
    return 1000 * waits.sort((a, b) => a - b)[waits.length / 2];
  },

  async 'graphile-worker'() {
    const { Logger, makeWorkerUtils, run } = require('graphile-worker');
    const options = { pgPool: new Pool({ max: 25 }).on('error', console.error).on('connect', (client) => client.on('error', console.error)),
      logger: new Logger(() => () => {}) };
    await db.query('DROP SCHEMA IF EXISTS graphile_worker CASCADE');
    const utils = await makeWorkerUtils(options);
    await load(150000, (orders) => utils.addJobs(orders.map((payload) => ({ identifier: 'job', payload }))));
    await db.query('VACUUM ANALYZE graphile_worker._private_jobs');
    const worker = { concurrentJobs: 24, localQueue: { size: 500 }, completeJobBatchDelay: 0, failJobBatchDelay: 0 };
    return drain(150000, (job) => run({ ...options, taskList: { job }, preset: { worker } }), () => count('SELECT count(*) FROM graphile_worker.jobs'));
  },

  // Its own worker sleeps between batches, so this fetches them in a loop.
  async 'pg-boss'() {
    const PgBoss = require('pg-boss');
    await db.query('DROP SCHEMA IF EXISTS pgboss CASCADE');
    const boss = await new PgBoss({ host: process.env.PGHOST, supervise: false, schedule: false }).start();
    await boss.createQueue('jobs');
    await load(50000, (orders) => boss.insert(orders.map((data) => ({ name: 'jobs', data }))));
    await db.query('VACUUM ANALYZE pgboss.job');
    const loop = async (job) => {
      for (let jobs; (jobs = await boss.fetch('jobs', { batchSize: 5000, priority: false })).length > 0;) {
        jobs.forEach(job);
        await boss.complete('jobs', jobs.map(({ id }) => id));
      }
    };
    return drain(50000, (job) => [loop(job), loop(job)], () => count("SELECT count(*) FROM pgboss.job WHERE state <> 'completed'"));
  },

  async BullMQ() {
    const bull = require('bullmq');
    const connection = { path: process.env.BENCH_REDIS_FSYNC_UNIX };
    const queue = new bull.Queue(`jobs${process.pid}`, { connection });
    await load(40000, (orders) => queue.addBulk(orders.map((data) => ({ name: 'job', data, opts: { removeOnComplete: true } }))));
    return drain(40000, (job) => new bull.Worker(queue.name, async () => job(), { connection, concurrency: 500 }),
      () => queue.getJobCountByTypes('waiting', 'active'));
  },
};

trials[process.argv[2]]().then((figure) => {
  console.log(Math.round(figure));
  process.exit();
});

// The calls for an application's transaction, with node-postgres and each ORM.  calls.py is its twin.
// The argument is the directory of Prisma's generated client.  Prints a line per check: name, got, expected.

const { PrismaPg } = require('@prisma/adapter-pg');
const drizzle = require('drizzle-orm');
const { drizzle: connectDrizzle } = require('drizzle-orm/node-postgres');
const kysely = require('kysely');
const { Pool } = require('pg');
const ring = require('stream-ring');

const { PrismaClient } = require(process.argv[2]);
const pool = new Pool();
const prisma = new PrismaClient({ adapter: new PrismaPg({}) });
const check = (name, got, expected) => console.log([name, ring.stringify(got), ring.stringify(expected)].join('\t'));
const failure = (promise) => promise.then(() => 'none', (error) => error.name);
const AWKWARD = 'it\'s "?" $1 %s :p0 \\ → 😀';

const transactions = {
  async pg(work) {
    const db = await pool.connect();
    try {
      await db.query('BEGIN');
      await work(db);
      await db.query('COMMIT');
    } finally {
      await db.query('ROLLBACK');
      db.release();
    }
  },
  Prisma: (work) => prisma.$transaction((tx) => work((...sql) => tx.$queryRaw(...sql)), { timeout: 100000, maxWait: 100000 }),
  Drizzle: (work) => connectDrizzle(pool).transaction((tx) => work((...sql) => tx.execute(drizzle.sql(...sql)))),
  Kysely: (work) => new kysely.Kysely({ dialect: new kysely.PostgresDialect({ pool }) }).transaction()
    .execute((tx) => work((...sql) => kysely.sql(...sql).execute(tx))),
};

async function calls(name, transaction) {
  const payloads = [{ big: 2n ** 70n, fine: new ring.Decimal('0.10000000000000000001') }, [1, 2], [], AWKWARD, null, false];
  const stored = async (stream) => (await ring.readPage(pool, stream, 0)).events;
  await pool.query('SELECT stream_ring.reset_stream(stream) FROM stream_ring.streams');

  await transaction(async (db) => {
    for (const payload of payloads) await ring.publish(db, 'json', payload);
    await ring.publish(db, 'text', AWKWARD, { key: 2n ** 63n, headers: { a: AWKWARD } });
    await ring.publish(db, 'bytea', Buffer.from([0, 255]));
    check(`${name}: a batch drops repeats`, await ring.publishBatch(db, 'json',
      [{ payload: 1, dedupeId: 7, key: AWKWARD }, { payload: 2, dedupeId: '7' }, { payload: '3', headers: { h: 1 } }]), 2);
    check(`${name}: timers`, [await ring.schedule(db, 'json', 1, 3600, { id: 1 }), await ring.schedule(db, 'text', 'x', new Date(4e12)),
      await ring.schedule(db, 'json', 2, 1, { id: 1, replace: false }), await ring.unschedule(db, 'json', 2)], [true, true, false, false]);
    check(`${name}: pending`, (await ring.pending(db, 'text')).map((event) => event.payload), [AWKWARD]);
  });
  check(`${name}: payloads`, (await stored('json')).map((event) => event.payload), [...payloads, 1, '3']);
  check(`${name}: keys and headers`, [...await stored('text'), ...(await stored('json')).slice(-2)].map((event) => [event.key, event.headers]),
    [['9223372036854775808', { a: AWKWARD }], [AWKWARD, {}], [null, { h: 1 }]]);
  check(`${name}: bytes`, [...(await stored('bytea'))[0].payload], [0, 255]);
  check(`${name}: a timer waits`, await ring.unschedule(pool, 'json', '1'), true);

  check(`${name}: errors are typed`, await failure(transaction(async (db) => {
    await ring.publish(db, 'bytea', Buffer.from([1]));
    await ring.publishBatch(db, 'full', [{ payload: 1 }, { payload: 2 }]);
  })), 'StreamFullError');
  check(`${name}: and roll back`, (await stored('bytea')).length, 1);

  const seen = [];
  const worker = new ring.Worker()
    .handle('json', 'sevens', (event, { db }) => ring.publish(db, 'text', `saw ${event.payload}`))
    .handleBatches('text', 'all', (events) => seen.push(...events.map((event) => [event.payload, event.headers])));
  await failure(transaction(async (db) => {
    await ring.withTraceparent('trace', () => ring.publish(db, 'json', 1, { headers: { tenant: 7 } }));
    await ring.publish(db, 'json', 2, { headers: { tenant: 8 } });
    check(`${name}: a test runs a worker over its events, once`, [await worker.runPending(db), await worker.runPending(db), seen],
      [2, 0, [['saw 1', { traceparent: 'trace' }]]]);
    throw new Error('roll back');
  }));
}

async function main() {
  for (const [name, transaction] of Object.entries(transactions)) await calls(name, transaction);
  check('what would be changed on the way is refused', await Promise.all([ring.publish(pool, 'json', NaN), ring.publish(pool, 'json'),
    ring.publish(pool, 'json', 1, { key: {} }), ring.publish(pool, 'json', 1, { key: 2 ** 60 }), ring.publish(pool, 'json', 1, 'key'),
    ring.publish(pool, 'json', 1, { dedupe_id: 1 }), ring.publish(pool, 'json', Promise.resolve(1)), ring.schedule(pool, 'json', 1, Date.now()),
    (async () => new ring.Worker({ database: pool }))()].map(failure)), Array(9).fill('TypeError'));
  const numbers = ['0.30000000000000004', '9007199254740991', '1.5e300', '9007199254740992', '1e400', '1e-400', '123456789.123456789'];
  check('a number is plain if that is exact', numbers.map((text) => ring.parse(text).constructor.name),
    ['Number', 'Number', 'Number', 'BigInt', 'Decimal', 'Decimal', 'Decimal']);
  await Promise.all([pool.end(), prisma.$disconnect()]);
}

main();

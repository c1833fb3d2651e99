// A worker, a reader or a mirror for test/perl/StreamRing/Player.pm; play.py is its twin.
//
// An event's payload says what its job does:
//   sleep    takes so many seconds, at its first attempt      fail    fails at so many attempts, with any bytes
//   snooze   is snoozed once, for so many seconds             giveup  gives up
//   forward  publishes itself to that stream, in its transaction
//   ends     runs that command there, at its first attempt

const { writeSync } = require('node:fs');
const { setTimeout: sleep } = require('node:timers/promises');
const { GiveUp, Mirror, publish, Reader, Snooze, stringify, Worker } = require('stream-ring');

const options = JSON.parse(process.argv[3]);
const nodes = options.nodes.map((servers) => servers.map((server) => ({ ...server, user: options.user, database: options.dbname })));
const print = (kind, members) => writeSync(1, `${stringify({ kind, time: Date.now() / 1000, ...members })}\n`);
const onError = (error, where) => print('error', { where, sqlstate: error.sqlstate ?? error.code, message: Buffer.from(String(error.message)).toString() });
const shown = ({ seq, key, payload, attempt, missed, headers }) => (
  { seq, key, attempt, missed, headers, payload: Buffer.isBuffer(payload) ? payload.toString('hex') : payload });
const snoozed = new Set();

async function job(consumer, events, context, transaction) {
  for (const event of events) print('start', { consumer, size: events.length, ...shown(event) });
  let outcome = 'failed';
  try {
    for (const { seq, key, payload, attempt } of events) {
      if (transaction) await context.db.query('INSERT INTO effects (key, n) VALUES ($1, $2)', [key, payload.n]);
      if (payload?.ends && attempt === 1) await context.db.query(payload.ends);
      if (payload?.forward) await publish(context.db, payload.forward, payload);
      if (payload?.sleep && attempt === 1) await sleep(payload.sleep * 1000, null, { signal: context.signal });
      if (payload?.fail >= attempt) throw new Error('nul \0, arrow →, half \ud800');
      if (payload?.giveup) throw new GiveUp('hopeless');
      if (payload?.snooze && !snoozed.has(seq) && snoozed.add(seq)) throw new Snooze(payload.snooze);
    }
    outcome = 'end';
  } finally {
    for (const event of events) print(context.signal.aborted ? 'cancelled' : outcome, { consumer, ...shown(event) });
  }
}

async function worker() {
  const it = new Worker({ nodes, onError, leaseSeconds: options.lease, graceSeconds: options.grace, timeoutSeconds: options.timeout });
  for (const { stream, consumer, ...rest } of options.handlers) {
    if (rest.size) it.handleBatches(stream, consumer, (events, context) => job(consumer, events, context, rest.transaction), rest);
    else it.handle(stream, consumer, (event, context) => job(consumer, [event], context, rest.transaction), rest);
  }
  await it.run();
}

async function reader() {
  const { stream, keys, headers, after, since } = options;
  const onGap = options.skip && ((gap) => print('gap', { sqlstate: gap.sqlstate, missed: gap.missed }));
  const it = new Reader(stream, { database: nodes[0], keys, headers, after: since ? new Date(since) : after, onGap, onError });
  process.once('SIGTERM', () => it.stop());
  try {
    for await (const event of it) print('event', shown(event));
  } catch (error) {
    onError(error, 'raised');
  }
  print('position', { position: it.position });
}

async function mirror() {
  await new Mirror(options.stream, options.consumer, {
    upsert(table, key, row) {
      if (row.v === 'poison') throw new Error('poison \0');
      if (row.v === 'stall' && !options.brisk && print('stalled')) process.kill(process.pid, 'SIGSTOP');
      if (options.slow) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, options.slow * 1000);
      print('upsert', { table, key, row });
    },
    delete: (table, key) => print('delete', { table, key }),
    flush() {
      if (options.unflushable-- > 0) throw new Error('no flush');
      print('flush');
    },
  }, { database: nodes[0], tables: options.tables, onError }).run();
}

({ worker, reader, mirror })[process.argv[2]]();
print('ready');

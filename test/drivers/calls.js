// The SQL interface through node-postgres.  Prints a line per check: name, got, expected.

const { Client } = require('pg');

const ID = '0b7e1c5e-3f43-4a55-9a0f-6d1f0e7c2a11';
const BIG = 2n ** 63n - 1n;
const EVENT = { name: 'é "quoted" \\ {a,b}', list: [1, null] };
const BYTES = Buffer.from([...Array(256).keys()]);

const client = new Client();

// The rows, or the error's SQLSTATE.
function rows(text, ...values) {
  return client.query({ text, values, rowMode: 'array' }).then((result) => result.rows, (error) => error.code);
}

function check(name, got, expected) {
  console.log([name, JSON.stringify(got), JSON.stringify(expected)].join('\t'));
}

async function publishes(name, stream, call, values, expected) {
  const [[position]] = await rows('SELECT stream_ring.last_seq($1)', stream);
  const read = stream === 'json' ? 'read' : `read_${stream}`;
  let result = await rows(`SELECT stream_ring.${call}`, stream, ...values);
  if (typeof result !== 'string') {
    result = await rows(`SELECT key, payload FROM stream_ring.${read}($1, $2)`, stream, position);
  }
  check(name, result, expected);
}

async function publishing() {
  for (const kind of ['json', 'text', 'bytea']) {
    await rows(`SELECT stream_ring.create_stream($1, retention_seconds => $2, max_bytes => $3,
      payload_type => $1, durable => $4, dedupe_ids => $5)`, kind, 3600, 2 ** 32, true, 100);
  }
  check('create_stream', await rows('SELECT count(*) FROM stream_ring.streams WHERE max_bytes = $1', 2 ** 32), [['3']]);

  const one = 'publish($1, $2, $3, $4)';
  await publishes('an object', 'json', 'publish($1, $2)', [EVENT], [[null, EVENT]]);
  await publishes('a number', 'json', one, [1.5, null, undefined], [[null, 1.5]]);
  await publishes('a stringified array', 'json', one, [JSON.stringify([1, 2]), null, null], [[null, [1, 2]]]);
  await publishes('a bare array', 'json', one, [[1, 2], null, null], '22P02');
  await publishes('a bare empty array', 'json', one, [[], null, null], [[null, {}]]);
  for (const label of ['é', 7, 1.5, BIG, ID]) {
    await publishes(`key and id ${label}`, 'json', one, [{}, label, label], [[String(label), {}]]);
    await publishes(`id ${label} again`, 'json', one, [{}, null, String(label)], []);
  }
  await publishes('an id alone', 'json', 'publish($1, $2, dedupe_id => $3)', [{}, 8], [[null, {}]]);
  await publishes('text', 'text', one, ['é\\', 'k', null], [['k', 'é\\']]);

  const binary = 'publish_bytea($1, $2, $3, $4)';
  const likeHex = Buffer.from('\\x41');
  await publishes('a Buffer', 'bytea', binary, [BYTES, 1, 1], [['1', BYTES]]);
  await publishes('a Buffer that looks like hex', 'bytea', binary, [likeHex, null, null], [[null, likeHex]]);
  await publishes('a Buffer with a cast', 'bytea', 'publish($1, $2::bytea)', [BYTES], [[null, BYTES]]);
  await publishes('a Buffer given to publish', 'bytea', one, [BYTES, null, null], '22021');

  const batch = 'publish_batch($1, $2, $3, $4)';
  await publishes('an array of objects', 'json', batch, [[EVENT, {}], ['a', null], [101, 102]], [['a', EVENT], [null, {}]]);
  await publishes('a stringified batch', 'json', batch, [JSON.stringify([EVENT, [2]]), [1, BIG], [102, 103]],
    [[String(BIG), [2]]]);
  await publishes('stringified keys and ids', 'json', batch,
    [[1, 2, 3], ['a', 7, null], [103, 'x', null]].map((array) => JSON.stringify(array)), [['7', 2], [null, 3]]);
  await publishes('an array of strings', 'text', batch, [['', 'NULL', 'a,b'], null, null],
    [[null, ''], [null, 'NULL'], [null, 'a,b']]);
  await publishes('an array of Buffers', 'bytea', batch, [[BYTES, likeHex, Buffer.alloc(0)], null, null],
    [[null, BYTES], [null, likeHex], [null, Buffer.alloc(0)]]);
  await publishes('an empty batch', 'json', batch, [[], [], []], []);
  await publishes('a null payload', 'json', one, [null, null, null], '22004');
  await publishes('invalid JSON', 'json', one, ['{', null, null], '22P02');
}

async function reading() {
  await rows("SELECT stream_ring.create_stream('jobs', max_events => $1, on_full => $2)", 3, 'reject');
  await rows("SELECT stream_ring.create_consumer('jobs', $1)", 'solo');
  await rows("SELECT stream_ring.create_consumer('jobs', $1, partitions => $2, max_attempts => $3)", 'team', 4, 5);
  check('wait times out', await rows('SELECT stream_ring.wait($1, $2, $3)', 'jobs', null, 0.01), [[false]]);
  check('publish_batch counts', await rows("SELECT stream_ring.publish_batch('jobs', $1, $2)", [1, 2, 3], [9, 9, 9]), [[3]]);
  check('SR003', await rows("SELECT stream_ring.publish('jobs', $1)", {}), 'SR003');
  check('wait', await rows('SELECT stream_ring.wait($1, $2, $3)', 'jobs', '2', 5), [[true]]);
  check('wait_ready', await rows('SELECT stream_ring.wait_ready($1, $2)', ['jobs', 'text'], [3n, null]), [[['text']]]);
  check('read since', await rows('SELECT seq, missed FROM stream_ring.read($1, max_events => $2, since => $3)',
    'jobs', 1, new Date(2020, 0)), [['1', '0']]);
  check('read_batch', await rows('SELECT * FROM stream_ring.read_batch($1, $2)', 'jobs', 1), [['3', 2, '0', [2, 3]]]);
  check('SR002', await rows('SELECT * FROM stream_ring.read($1, $2)', 'jobs', BIG), 'SR002');

  const consume = 'SELECT seq FROM stream_ring.consume($1, $2, $3)';
  check('consume', await rows(consume, 'jobs', 'solo', 2), [['1'], ['2']]);
  check('ack of undefined', await rows('SELECT stream_ring.ack($1, $2, $3)', 'jobs', 'solo', undefined), [['']]);
  await rows('SELECT stream_ring.ack($1, $2, $3)', 'jobs', 'solo', '2');
  check('ack', await rows(consume, 'jobs', 'solo', 2), [['3']]);

  const claim = "SELECT lease, attempt, seq FROM stream_ring.claim('jobs', 'team', $1, $2)";
  const [[failed]] = await rows(claim, 1, 600);
  await rows("SELECT stream_ring.nack('jobs', 'team', $1, $2, $3)", failed, 0, 'failed');
  check('SR005', await rows("SELECT stream_ring.ack_lease('jobs', 'team', $1)", failed), 'SR005');
  const [[lease, attempt, seq]] = await rows(claim, 1, 600.5);
  check('claim after nack', [attempt, seq], [2, '1']);
  await rows("SELECT stream_ring.ack_lease('jobs', 'team', $1, $2)", Number(lease), seq);
  check('ack_lease with a Number', (await rows(claim, 10, 600)).map((row) => row[2]), ['2', '3']);

  await rows('SELECT stream_ring.trim_stream($1, $2)', 'text', 1);
  check('SR001', await rows('SELECT * FROM stream_ring.read_text($1, $2)', 'text', 0), 'SR001');
}

async function leasing() {
  await rows("SELECT stream_ring.create_stream('hooks'), stream_ring.create_stream('dead')");
  await rows("SELECT stream_ring.create_consumer('hooks', 'w', partitions => 1, dead_letter => 'dead')");
  await rows("SELECT stream_ring.publish_batch('hooks', $1, $2)", [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 5]);
  const [[lease]] = await rows("SELECT lease FROM stream_ring.claim('hooks', 'w', 1, worker => $1)", 'me');
  check('claim with a lease', await rows("SELECT seq FROM stream_ring.claim('hooks', 'w', lease => $1, max_per_key => $2)", lease, 1),
    [['2'], ['3'], ['4'], ['5']]);
  check('ack_events', await rows("SELECT stream_ring.ack_events('hooks', 'w', $1, $2)", lease, [1, '2']), [['2']]);
  check('nack_event', await rows("SELECT stream_ring.nack_event('hooks', 'w', $1, $2, $3, $4, $5)", lease, 3, 'failed', 0.5, true), [['']]);
  check('snooze_event', await rows("SELECT stream_ring.snooze_event('hooks', 'w', $1, $2, $3)", lease, 4, 3600), [['']]);
  check('leased', await rows("SELECT seq, key, payload FROM stream_ring.leased('hooks', 'w', $1)", lease), [['5', '5', 5]]);
  check('snooze_key', await rows("SELECT stream_ring.snooze_key('hooks', 'w', $1, $2)", 6, '1 hour'), [['']]);
  check('held', await rows("SELECT seq, payload FROM stream_ring.held('hooks', 'w', $1)", 4), [['4', 4]]);
  check('skip_key', await rows("SELECT stream_ring.skip_key('hooks', 'w', $1)", 4), [['1']]);
  check('redrive by key', await rows("SELECT stream_ring.redrive('hooks', 'w', key => $1)", 3), [['1']]);
}

async function tagging() {
  await rows("SELECT stream_ring.create_stream('tagged', compression => $1)", 'none');
  const [A, B] = [{ tenant: '7' }, { tenant: 'é "8"' }];
  for (const [name, call, values, expected] of [
    ['an object', 'publish', [1, 'a', A], [A]],
    ['a string', 'publish', [1, 7, JSON.stringify(B)], [B]],
    ['undefined', 'publish', [1, null, undefined], [null]],
    ['one for a batch', 'publish_batch', [[1, 2], null, A], [A, A]],
    ['a stringified array', 'publish_batch', [[1, 2], [7, 8], JSON.stringify([null, B])], [null, B]],
    ['an array of objects', 'publish_batch', [[1, 2], ['a', 'b'], [B, null]], [B, null]],
  ]) {
    const [[position]] = await rows("SELECT stream_ring.last_seq('tagged')");
    await rows(`SELECT stream_ring.${call}('tagged', $1, $2, headers => $3)`, ...values);
    check(`headers as ${name}`, await rows("SELECT headers FROM stream_ring.read('tagged', $1)", position),
      expected.map((headers) => [headers]));
  }

  const filtered = "SELECT seq::int FROM stream_ring.read('tagged', keys => $1, headers => $2)";
  check('a filter of keys', await rows(filtered, ['a', 7], null), [[1], [2], [6], [8]]);
  check('a filter of headers', await rows(filtered, undefined, B), [[2], [7], [8]]);
  check('a filtered wait', await rows("SELECT stream_ring.wait('tagged', $1, 0, keys => $2, headers => $3)", 1, ['a'], A),
    [[false]]);
  check('read_position', await rows('SELECT stream_ring.read_position($1)', 'tagged'), [['9']]);
  check('whole_transactions',
    await rows("SELECT seq, txn, last_in_txn FROM stream_ring.read('tagged', 3, 1, whole_transactions => $1)", true),
    [['4', '4', false], ['5', '4', true]]);
}

async function quantities() {
  const [[interval]] = await rows("SELECT interval '90 minutes'");
  for (const [name, duration, size, count] of [
    ['strings', '90 minutes', '64MB', '1e6'],
    ['numbers', 5400, 2 ** 26, 1e6],
    ['an interval and BigInts', interval, 2n ** 26n, 10n ** 6n],
  ]) {
    await rows('SELECT stream_ring.create_stream($1, $2, $3, $4)', name, duration, size, count);
    await rows("SELECT stream_ring.create_consumer($1, 'c', partitions => 1, max_backoff_seconds => $2, hold_bytes => $3)",
      name, duration, size);
    await rows("SELECT stream_ring.publish($1, '1')", name);
    check(`settings as ${name}`, await rows(`SELECT retention_seconds, max_bytes, max_events, max_backoff_seconds, hold_bytes
      FROM stream_ring.streams JOIN stream_ring.consumers USING (stream) WHERE stream = $1`, name),
      [[5400, '67108864', '1000000', 5400, '67108864']]);
    check('and as the limits of calls', await rows(
      "SELECT r.seq, c.seq FROM stream_ring.read($1, 0, $2, $3) r, stream_ring.claim($1, 'c', $2, $4) c",
      name, count, size, duration), [['1', '1']]);
  }
}

client.connect().then(publishing).then(reading).then(leasing).then(tagging).then(quantities).finally(() => client.end());

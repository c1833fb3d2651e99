// Browsers for docs/examples/feed.js, whose port is the argument.  Prints a line per check: name, got, expected.

const http = require('node:http');
const { setTimeout: sleep } = require('node:timers/promises');
const { Client } = require('pg');

const CLIENTS = 500;
const TENANTS = 250;
const db = new Client();
const published = Array.from({ length: TENANTS }, () => []);
let lastNumber = 0;

function check(name, got, expected) {
  console.log([name, JSON.stringify(got), JSON.stringify(expected)].join('\t'));
}

async function until(condition) {
  for (const deadline = Date.now() + 120000; !(await condition()); await sleep(10)) {
    if (Date.now() > deadline) throw new Error(`never true: ${condition}`);
  }
}

async function value(text, ...values) {
  return (await db.query({ text, values, rowMode: 'array' })).rows[0]?.[0];
}

const describe = (event) => event.n ?? [event.op, event.old?.tenant, event.new?.tenant].join(' ');

// Follows the rules of EventSource.  "got" has each event's number or change, or "gap".
class Browser {
  constructor(tenant, lastId) {
    Object.assign(this, { tenant, lastId, got: [] });
  }

  connect() {
    const headers = this.lastId === undefined ? {} : { 'Last-Event-ID': this.lastId };
    const target = { host: '127.0.0.1', port: process.argv[2], path: `/tenants/${this.tenant}`, headers, agent: false };
    return new Promise((resolve, reject) => {
      http.get(target, (response) => {
        let rest = '';
        this.response = response.setEncoding('utf8').on('error', () => {}).on('data', (text) => {
          const messages = (rest + text).split('\n\n');
          rest = messages.pop();
          if (!response.destroyed) messages.forEach((message) => this.receive(message));
        });
        resolve(this);
      }).on('error', reject);
    });
  }

  receive(message) {
    const field = (name) => [...message.matchAll(new RegExp(`^${name}: (.*)`, 'gm'))].map((match) => match[1]).join('\n');
    this.lastId = field('id');
    if (field('data') !== '') this.got.push(field('event') || describe(JSON.parse(field('data'))));
  }

  close() {
    this.response.destroy();
  }
}

// One transaction.  A tenant is a string or a number.  A payload has a line break, which must not end its message.
async function publish(tenants, padding = 0) {
  const payloads = tenants.map((tenant) => {
    published[tenant].push(++lastNumber);
    return `{"n": ${lastNumber},\n\n"pad": "${'x'.repeat(padding)}"}`;
  });
  await value("SELECT stream_ring.publish_batch('updates', $1, headers => $2)", `[${payloads}]`,
    JSON.stringify(tenants.map((tenant) => ({ tenant: (tenant + lastNumber) % 3 ? String(tenant) : tenant }))));
}

async function caughtUp(browsers) {
  const end = await value("SELECT stream_ring.last_seq('updates')");
  await until(() => browsers.every((browser) => browser.lastId === end));
}

function wrong(browsers) {
  return browsers.filter((browser) => String(browser.got) !== String(published[browser.tenant])).length;
}

async function crowd() {
  const everyone = [...published.keys()];
  const browsers = await Promise.all(Array.from({ length: CLIENTS }, (_, n) => new Browser(n % TENANTS).connect()));
  for (let round = 0; round < 4; round++) await publish(everyone);
  await caughtUp(browsers);
  check('500 clients get their own events, once and in order', wrong(browsers), 0);

  const sleepers = browsers.filter((_, n) => n % 3 === 0);
  sleepers.forEach((browser) => browser.close());
  await publish(everyone);
  const returns = Promise.all(sleepers.map((browser) => browser.connect()));
  for (let round = 0; round < 10; round++) await publish(everyone);
  await returns;
  await caughtUp(browsers);
  check('those that come back during more events resume from Last-Event-ID', wrong(browsers), 0);
  check('all over at most four connections',
    await value("SELECT count(*) BETWEEN 1 AND 4 FROM pg_stat_activity WHERE application_name = 'feed'"), true);

  const [slow, prompt] = [browsers[1], browsers[1 + TENANTS]];
  slow.response.pause();
  for (let round = 0; round < 20; round++) await publish(Array(10).fill(slow.tenant), 100000);
  await caughtUp([prompt]);
  slow.response.resume();
  await caughtUp(browsers);
  check('a client that stops reading holds up nobody, and misses nothing', wrong(browsers), 0);
  browsers.forEach((browser) => browser.close());
}

async function captured() {
  await db.query(`CREATE TABLE tickets (id int PRIMARY KEY, tenant text);
    SELECT stream_ring.capture_table('tickets', 'updates', headers => '{tenant}')`);
  const browsers = await Promise.all([7, 8].map((tenant) => new Browser(tenant).connect()));
  for (const change of ["INSERT INTO tickets VALUES (1, '7')", "UPDATE tickets SET tenant = '8'", 'TRUNCATE tickets']) {
    await caughtUp(browsers);
    await value(change);
  }
  await caughtUp(browsers);
  check('a captured row leaves one tenant and enters another, and both reload after a TRUNCATE',
    browsers.map((browser) => browser.got), [['INSERT  7', 'DELETE 7 ', 'gap'], ['INSERT  8', 'gap']]);
  browsers.forEach((browser) => browser.close());
}

async function gaps() {
  const trimAll = "SELECT stream_ring.trim_stream('updates', stream_ring.last_seq('updates'))";
  const [away, quiet] = await Promise.all([new Browser(0).connect(), new Browser(1).connect()]);
  await caughtUp([away, quiet]);
  away.close();
  await publish([0, 0, 2]);
  await caughtUp([quiet]);
  quiet.close();
  await value(trimAll);

  const stranger = new Browser(0, '999999999999');
  const all = await Promise.all([away, quiet, stranger].map((browser) => browser.connect()));
  await caughtUp(all);
  await publish([0, 1]);
  await caughtUp(all);
  check('a client that was away too long is told, and carries on', away.got, ['gap', lastNumber - 1]);
  check('as is one from another history', stranger.got, ['gap', lastNumber - 1]);
  check('a quiet tenant meets no false gap', quiet.got, [lastNumber]);

  await value("SELECT stream_ring.alter_stream('updates', max_events => 1)");
  await publish([1, 1, 1], 100000);
  await caughtUp(all);
  check('when the server itself meets a gap, its clients are told', quiet.got.slice(1), ['gap']);
  all.forEach((browser) => browser.close());

  const { response } = await new Browser(0, "1'; --").connect();
  check('an id that is no number is refused', response.statusCode, 400);
}

db.connect().then(crowd).then(captured).then(gaps).then(() => db.end());

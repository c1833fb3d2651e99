// Sends each browser its own tenant's events of the stream "updates", as
// Server-Sent Events, over at most four database connections.
//
// Run it with PGHOST, PGUSER and the like set:  PORT=8080 node feed.js
//
// One connection follows the whole stream, and hands each event to the clients
// that are up to date.  A client that has just come, or has fallen behind,
// reads its tenant's events through a small pool until it is up to date too.

const http = require('node:http');
const { Client, Pool } = require('pg');

const STREAM = 'updates';
const HEARTBEAT_MS = Number(process.env.HEARTBEAT_MS ?? 15000);

const pool = new Pool({ max: 3 });
const live = new Map(); // each tenant's clients that are up to date
let livePosition;

const isGap = (error) => error.code === 'SR001' || error.code === 'SR002';
const later = (a, b) => (a > b ? a : b);
const liveClients = () => [...live.values()].flatMap((clients) => [...clients]);

async function lastSeq(db) {
  const { rows } = await db.query('SELECT stream_ring.last_seq($1) AS seq', [STREAM]);
  return BigInt(rows[0].seq);
}

// The browser sends the latest id back as Last-Event-ID.  An id alone fires no event there.
function send(client, position, fields = '') {
  client.position = position;
  client.response.write(`id: ${position}\n${fields}\n`);
}

function sendEvent(client, { seq, payload }) {
  send(client, BigInt(seq), payload.split(/\r\n|\r|\n/).map((line) => `data: ${line}\n`).join(''));
}

// Sends the next of the tenant's events, and moves past those of others.
async function catchUp(client) {
  const db = await pool.connect();
  try {
    const events = await db.query(`SELECT seq, payload, headers->'tenant' AS tenant
      FROM stream_ring.read_text($1, $2, 1000, 1048576, headers => $3)`, [STREAM, client.position, { tenant: client.tenant }]);
    const { rows } = await db.query('SELECT stream_ring.read_position($1) AS seq', [STREAM]);
    for (const event of events.rows) {
      // The filter also lets through events about a whole captured table, which may name other tenants.
      if (event.tenant === client.tenant) sendEvent(client, event);
      else send(client, BigInt(event.seq), 'event: gap\ndata: table\n');
    }
    send(client, later(client.position, BigInt(rows[0].seq)));
  } catch (error) {
    if (!isGap(error)) throw error;
    send(client, await lastSeq(db), `event: gap\ndata: ${error.code}\n`);
  } finally {
    db.release();
  }
}

// Resolves when the client is to read for itself again, or has gone.
function stayLive(client) {
  return new Promise((resolve) => {
    const clients = live.get(client.tenant) ?? new Set();
    live.set(client.tenant, clients.add(client));
    client.leave = () => {
      if (clients.delete(client) && clients.size === 0) live.delete(client.tenant);
      client.position = later(client.position, livePosition);
      resolve();
    };
  });
}

async function serve(client) {
  const { response } = client;
  while (!response.destroyed) {
    await catchUp(client);
    if (client.position >= livePosition && !response.destroyed && !response.writableNeedDrain) await stayLive(client);
    if (response.writableNeedDrain && !response.destroyed) await new Promise((resolve) => { client.wake = resolve; });
  }
}

// A captured event may concern other tenants than its header's, and the filter knows what each should get.
function needsFilter({ payload }) {
  const op = /^\{"op":"(\w+)","schema":/.exec(payload)?.[1];
  if (op !== 'UPDATE') return ![undefined, 'INSERT', 'READ', 'DELETE'].includes(op);
  const change = JSON.parse(payload);
  return change.old?.tenant !== change.new?.tenant;
}

// Nothing is queued for a client that cannot keep up: it leaves, and the stream is its queue.
function handOut(event) {
  if (needsFilter(event)) for (const client of liveClients()) client.leave();
  livePosition = BigInt(event.seq);
  for (const client of live.get(event.tenant) ?? []) {
    if (client.position < livePosition) sendEvent(client, event);
    if (client.response.writableNeedDrain) client.leave();
  }
}

async function follow(db) {
  for (;;) {
    try {
      const { rows } = await db.query(`SELECT seq, payload, headers->'tenant' AS tenant
        FROM stream_ring.read_text($1, $2, wait_seconds => 60)`, [STREAM, livePosition]);
      rows.forEach(handOut);
    } catch (error) {
      if (!isGap(error)) throw error;
      // Each client now reads for itself, and so meets the gap.
      const position = await lastSeq(db);
      for (const client of liveClients()) client.leave();
      livePosition = position;
    }
  }
}

// A real server takes the tenant from the session, not from the URL.
function accept(request, response) {
  const tenant = /^\/tenants\/(\w+)$/.exec(request.url)?.[1];
  const lastId = request.headers['last-event-id'];
  if (tenant === undefined || !/^\d{1,18}$/.test(lastId ?? '0')) return response.writeHead(400).end();

  const client = { tenant, response, position: BigInt(lastId ?? livePosition), leave() {}, wake() {} };
  response.writeHead(200, { 'Content-Type': 'text/event-stream', 'Cache-Control': 'no-store' });
  response.on('drain', () => client.wake());
  response.on('close', () => {
    client.leave();
    client.wake();
  });
  return serve(client).catch((error) => {
    console.error(error);
    response.end();
  });
}

// A quiet tenant's id must move too, or its browser would come back to a false gap.
function heartbeat() {
  for (const client of liveClients()) send(client, later(client.position, livePosition));
}

async function main() {
  const db = new Client();
  await db.connect();
  livePosition = await lastSeq(db);
  setInterval(heartbeat, HEARTBEAT_MS);
  const server = http.createServer(accept).listen(Number(process.env.PORT ?? 8080), '127.0.0.1', () => {
    console.log(`listening on port ${server.address().port}`);
  });
  await follow(db);
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});

// Sends each browser its own tenant's events of the stream "updates", as
// Server-Sent Events, over at most four database connections.
//
// Run it with PGHOST, PGUSER and the like set:  PORT=8080 node feed.js
//
// One reader follows the whole stream, only to wake the clients that an event
// concerns.  Each client reads for itself, so the stream is a slow one's queue.

const http = require('node:http');
const { Pool } = require('pg');
const { Reader, readPage } = require('stream-ring');

const STREAM = 'updates';
const HEARTBEAT_MS = Number(process.env.HEARTBEAT_MS ?? 15000);

const pool = new Pool({ max: 3 }).on('error', console.error);
const clients = new Map(); // a set for each tenant

function wake(client) {
  client.isBehind = true;
  client.resume?.();
}

function wakeAll() {
  for (const set of clients.values()) set.forEach(wake);
}

// A header may have the tenant as a string or as a number, and a filter tells those apart.
async function read({ tenant, position }) {
  const forms = /^(?:0|[1-9]\d*)$/.test(tenant) ? [tenant, BigInt(tenant)] : [tenant];
  const pages = await Promise.all(forms.map((form) => readPage(pool, STREAM, position, { headers: { tenant: form }, maxEvents: 100 })));
  const end = Math.min(...pages.map((page) => page.position));
  const events = new Map(pages.flatMap((page) => page.events).filter((event) => event.seq <= end).map((event) => [event.seq, event]));
  return {
    end,
    events: [...events.values()].sort((a, b) => a.seq - b.seq),
    gap: pages.find((page) => page.gap)?.gap,
    hasMore: pages.some((page) => page.events.length > 0 || page.gap),
  };
}

// The browser sends the latest id back as Last-Event-ID.  An id alone fires no event there.
async function catchUp(client) {
  const send = (position, fields) => client.response.write(`id: ${position}\n${fields}\n`);
  const { events, end, gap, hasMore } = await read(client);
  for (const event of events) {
    // The filter also lets through events about a whole captured table, which may name other tenants.
    const isOwn = String(event.headers.tenant) === client.tenant;
    send(event.seq, isOwn ? event.text.split(/\r\n|\r|\n/).map((line) => `data: ${line}\n`).join('') : 'event: gap\ndata: table\n');
  }
  client.position = gap ? await lastSeq() : end;
  client.isBehind ||= hasMore;
  send(client.position, gap ? `event: gap\ndata: ${gap.sqlstate}\n` : '');
}

async function lastSeq() {
  return Number((await pool.query('SELECT stream_ring.last_seq($1) AS seq', [STREAM])).rows[0].seq);
}

async function serve(client) {
  const { response } = client;
  client.position ??= await lastSeq();
  while (!response.destroyed) {
    if (client.isBehind && !response.writableNeedDrain) {
      client.isBehind = false;
      await catchUp(client);
    } else {
      await new Promise((resolve) => { client.resume = resolve; });
    }
  }
}

// A real server takes the tenant from the session, not from the URL.
function accept(request, response) {
  const tenant = /^\/tenants\/(\w+)$/.exec(request.url)?.[1];
  const lastId = request.headers['last-event-id'];
  if (tenant === undefined || !/^\d{1,16}$/.test(lastId ?? '0')) return response.writeHead(400).end();

  const client = { tenant, response, position: lastId && Number(lastId), isBehind: true };
  clients.set(tenant, (clients.get(tenant) ?? new Set()).add(client));
  response.writeHead(200, { 'Content-Type': 'text/event-stream', 'Cache-Control': 'no-store' });
  response.on('drain', () => wake(client)).on('close', () => wake(client));
  return serve(client).catch(console.error).finally(() => {
    response.end();
    if (clients.get(tenant).delete(client) && clients.get(tenant).size === 0) clients.delete(tenant);
  });
}

async function main() {
  const reader = new Reader(STREAM, { after: await lastSeq(), onGap: wakeAll });
  const server = http.createServer(accept).listen(Number(process.env.PORT ?? 8080), '127.0.0.1', () => {
    console.log(`listening on port ${server.address().port}`);
  });

  // A quiet tenant's id must move too, or its browser would come back to a false gap.
  setInterval(wakeAll, HEARTBEAT_MS);
  for await (const { headers, payload } of reader) {
    if (headers.tenant === undefined && payload?.op) wakeAll();
    for (const tenant of [headers.tenant, payload?.old?.tenant]) clients.get(String(tenant))?.forEach(wake);
  }
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});

// Prints each event of the stream "emails", at least once.
//
// Run it with PGHOST, PGUSER and the like set:  node worker.js

const { Client } = require('pg');

async function send(seq, payload) {
  console.log(seq, JSON.stringify(payload));
}

async function main() {
  const client = new Client();
  await client.connect();
  for (;;) {
    await client.query("SELECT stream_ring.wait_for('emails', 'mailer')");
    await client.query('BEGIN');
    const { rows } = await client.query(
      "SELECT seq, payload FROM stream_ring.consume('emails', 'mailer', auto_ack => true)");
    for (const { seq, payload } of rows) await send(seq, payload);
    await client.query('COMMIT');
  }
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});

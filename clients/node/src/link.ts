// A connection of the library's own.  It keeps no state in its session and
// prepares no statement, so a pooler may give each call another backend.

import { Client, DatabaseError, escapeLiteral, type ClientConfig } from 'pg';

import { typedError } from './errors';

/** A URL or the options of node-postgres.  Several are one server and its standbys, which are tried in turn. */
export type Database = string | ClientConfig | (string | ClientConfig)[];

/** @internal How long the server is asked to sleep at a time. */
export const WAIT_SECONDS = 5;

const BOOL = 16;
const NUMBERS = new Set([20, 23, 701]);

// Whatever parsers the application has set, these are used.
const types = {
  getTypeParser: (oid: number) => (NUMBERS.has(oid) ? Number : oid === BOOL ? (text: string) => text === 't' : String),
} as ClientConfig['types'];

type Value = string | number | null | undefined;

/** @internal A statement that calls a function of the extension's. */
export function select(name: string, ...values: Value[]): string {
  return `SELECT * FROM ${call(name, ...values)}`;
}

/** @internal */
export function call(name: string, ...values: Value[]): string {
  const literal = (value: Value): string => (value === null || value === undefined ? 'NULL' : escapeLiteral(String(value)));
  return `stream_ring.${name}(${values.map(literal).join(', ')})`;
}

/** @internal Will the same call fail again, however long one waits? */
export function isLasting(error: unknown): boolean {
  return error instanceof DatabaseError && !/^(?:08|40|53|55|57)/.test(error.code ?? '08');
}

/** @internal Seconds to wait after that many failures in a row. */
export function backoff(failures: number): number {
  return Math.min(0.025 * 2 ** failures, 4) * (0.75 + Math.random() / 2);
}

/** @internal */
export class Link {
  client: Client | undefined;
  private readonly addresses: ClientConfig[];
  private tries = 0;
  private closings = 0;
  private last: Promise<unknown> = Promise.resolve();

  constructor(database: Database = {}, private readonly timeoutSeconds = 15, private readonly needsPrimary = true) {
    if ([database].flat().some((address) => typeof address === 'object' && 'query' in address)) {
      throw new TypeError('a database is a URL or the options of a client, and not a client or a pool');
    }
    this.addresses = [database].flat().map((address) => (typeof address === 'string' ? { connectionString: address } : address));
  }

  /** Runs statements in one transaction, whatever the role's default settings. */
  transact<Row>(statements: string): Promise<Row[]> {
    const timeout = Math.ceil((this.timeoutSeconds + WAIT_SECONDS) * 1000);
    return this.run(`SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = ${String(timeout)}; ${statements}`);
  }

  /**
   * Resolves to the rows of the last query among the statements.  Calls take turns.  It connects only at
   * first and after a call has failed, so a transaction never goes on unawares on another connection.
   */
  run<Row>(statements: string): Promise<Row[]> {
    const closings = this.closings;
    const turn = this.last.then(() => {
      if (closings !== this.closings) throw new Error('the connection has been closed');
      return this.send<Row>(statements);
    });
    this.last = turn.catch(() => undefined);
    return turn;
  }

  /** Also fails the calls that have been made. */
  close(): void {
    this.closings++;
    this.disconnect();
  }

  private disconnect(): void {
    this.client?.end().catch(() => undefined);
    this.client?.connection.stream.destroy();
    this.client = undefined;
  }

  private async send<Row>(text: string): Promise<Row[]> {
    let isLate = false as boolean;
    const timer = setTimeout(() => {
      isLate = true;
      this.disconnect();
    }, (this.timeoutSeconds + WAIT_SECONDS + 1) * 1000);
    try {
      const client = this.client ?? await this.connect();
      const results = [await client.query({ text, rowMode: 'array', types })].flat();
      return (results.filter((result) => result.fields.length > 0).at(-1)?.rows ?? []) as Row[];
    } catch (error) {
      this.disconnect();
      throw isLate ? new Error('the server did not answer in time') : typedError(error);
    } finally {
      clearTimeout(timer);
    }
  }

  private async connect(): Promise<Client> {
    const address = this.addresses[this.tries++ % this.addresses.length];
    const client = new Client({ fallback_application_name: 'stream-ring', keepAlive: true, keepAliveInitialDelayMillis: 5000, ...address });
    this.client = client.on('error', () => undefined); // the next call meets it
    await Promise.race([client.connect(), new Promise((resolve) => client.connection.once('end', resolve))]);
    if (this.needsPrimary && (await client.query('SELECT WHERE pg_is_in_recovery()')).rowCount !== 0) {
      throw new Error(`the server at ${client.host}:${String(client.port)} is a standby`);
    }
    this.tries--; // this address comes first next time
    return client;
  }
}

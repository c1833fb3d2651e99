// The server works out what the store is to do; see sql/install/58_mirrors.sql in the extension.

import { randomUUID } from 'node:crypto';

import { Bell, now, untilSignal } from './bell';
import { describe, report, type ErrorListener } from './errors';
import { parse } from './json';
import { backoff, call, Link, select, WAIT_SECONDS, type Database } from './link';
import { checkFunction, checkOptions } from './options';

/** How many of its latest rows the mirror can take back, if a failover undoes them. */
const RECENT_ROWS = 100_000;

/** A slow store gets no more of a batch after this long, so that the server hears of its progress. */
const BATCH_SECONDS = 2;

/** Each call may come again.  A table is named as in SQL, with its schema, and a key is as events have it. */
export interface Store<Row = Record<string, unknown>> {
  upsert(table: string, key: string, row: Row): unknown;
  delete(table: string, key: string): unknown;
  /**
   * Called after each batch of those, which count as done only once it has returned.  If it throws, it must
   * discard the batch, since another copy of the mirror may go on from there.
   */
  flush?(): unknown;
}

export interface MirrorOptions {
  database?: Database;
  /** By default, all that are captured into the stream. */
  tables?: string[];
  /** The table in which it lists the store's keys.  The default is `<stream>_<consumer>_ledger`. */
  ledger?: string;
  /** By default, errors are printed. */
  onError?: ErrorListener;
  /** How long the server may take to answer, as when it sweeps a large table, and the store.  The default is 600. */
  timeoutSeconds?: number;
}

type Change = [id: string, seq: number, table: string, key: string, row: string | null];

/** Keeps a store equal to the tables that are captured into a stream. */
export class Mirror<Row = Record<string, unknown>> {
  private readonly link: Link;
  private readonly bell = new Bell();
  private recent: [string, string][] = [];
  private readonly name = randomUUID();
  private appliedSeq = 0;
  /** The store has rows that the ledger may not have been told of. */
  private isUnsure = false;
  private isStopped = false;
  private isWaiting = false;
  private errors = 0;

  constructor(
    readonly stream: string, readonly consumer: string, private readonly store: Store<Row>, private readonly options: MirrorOptions = {},
  ) {
    checkOptions(options, 'database, tables, ledger, onError, timeoutSeconds');
    for (const name of ['upsert', 'delete'] as const) checkFunction(Reflect.get(store, name), `the store's ${name}`);
    this.link = new Link(options.database, options.timeoutSeconds ?? 600);
  }

  /** Resolves after `stop`, SIGTERM or SIGINT. */
  async run(): Promise<void> {
    await untilSignal(() => { this.stop(); }, async () => {
      while (!this.isStopped) {
        await this.follow().catch(async (error: unknown) => {
          if (this.isStopped) return;
          this.link.close();
          report(this.options.onError, error, `${this.stream}/${this.consumer}`);
          await this.bell.wait(backoff(this.errors++));
        });
      }
    });
    this.link.close();
  }

  /** It ends once the batch in hand is done. */
  stop(): void {
    this.isStopped = true;
    if (this.isWaiting) this.link.close();
    this.bell.ring();
  }

  private async follow(): Promise<void> {
    const { stream, consumer, link, options } = this;
    this.isWaiting = true;
    const [[ledger]] = await link.transact(select('client_mirror_open', stream, consumer, options.ledger,
      options.tables && JSON.stringify(options.tables), this.appliedSeq, JSON.stringify(this.recent), this.isUnsure ? this.name : null)) as [[string]];

    while (!this.isStopped) {
      const changes = await link.transact<Change>(`BEGIN; ${select('client_mirror_due', ledger)}`);
      this.isWaiting = false;
      this.isUnsure = changes.length > 0;
      const outcomes = await this.apply(changes);
      const [[next]] = await link.run(`${select('client_mirror_advance', stream, consumer, ledger, this.name, outcomes)}; COMMIT`) as [[string]];
      this.isUnsure = false;
      this.errors = 0;
      this.isWaiting = true;
      await this.pause(next);
    }
  }

  private async pause(step: string): Promise<void> {
    if (this.isStopped || step === 'go') return;
    await (step === 'wait' ? this.link.transact(`SELECT ${call('wait_for', this.stream, this.consumer, WAIT_SECONDS)}`) : this.bell.wait(1));
  }

  private async apply(changes: Change[]): Promise<string> {
    const outcomes: Record<string, string | null> = {};
    const deadline = now() + BATCH_SECONDS;
    let hasFailed = false;
    if (this.recent.length > 2 * RECENT_ROWS) this.recent = this.recent.slice(-RECENT_ROWS);
    for (const [id, seq, table, key, row] of changes) {
      this.appliedSeq = Math.max(this.appliedSeq, seq);
      if (row !== null) this.recent.push([table, key]);
      try {
        await (row === null ? this.store.delete(table, key) : this.store.upsert(table, key, parse(row) as Row));
        outcomes[id] = null;
      } catch (error) {
        if (!hasFailed) report(this.options.onError, error, `${this.stream}/${this.consumer}, key ${key} of ${table}`);
        hasFailed = true;
        outcomes[id] = describe(error);
      }
      if (now() > deadline) break;
    }
    try {
      if (changes.length > 0) await this.store.flush?.();
    } catch (error) {
      await this.link.run('ROLLBACK'); // if that succeeds, no other copy has gone ahead
      this.isUnsure = false;
      throw error;
    }
    return JSON.stringify(outcomes);
  }
}

// One consumer on one node: its lease, and the calls that keep it filled.

import { randomBytes } from 'node:crypto';
import { hostname } from 'node:os';
import { setImmediate, setTimeout as sleep } from 'node:timers/promises';

import { Bell, now } from './bell';
import { describe, GiveUp, LeaseLostError, report, Snooze, UnknownPositionError, type ErrorListener } from './errors';
import type { Row } from './event';
import type { Handler, Job, Line, Source } from './handler';
import { backoff, call, Link, select } from './link';

interface Failure {
  seq: number;
  error?: string;
  seconds?: number;
  final?: boolean;
}

/** @internal What the lanes of a node share. */
export interface Node {
  readonly commands: Link;
  readonly spareLinks: Link[];
  readonly watcher: Bell;
  readonly leaseSeconds: number;
  readonly onError: ErrorListener | undefined;
  newLink(): Link;
}

/** The cursor keeps the function from ending the transaction unnoticed. */
const GUARD = 'transaction_of_the_worker';
const BEGIN = `BEGIN; DECLARE ${GUARD} NO SCROLL CURSOR WITH HOLD FOR SELECT stream_ring.client_refuse_commit()`;

const array = (seqs: number[]): string => `{${seqs.join()}}`;

/** @internal */
export class Lane implements Source {
  readonly bell = new Bell();
  lease: number | null = null;
  /** If not, the node's watcher waits until it may. */
  mayHaveWork = true;
  /** When a worker that is stopping gives up its jobs. */
  stopAt = Infinity;

  private readonly name = `${hostname().slice(0, 32)}:${String(process.pid)}:${randomBytes(6).toString('hex')}`;
  private readonly lines = new Map<string | number, Line>();
  private done: number[] = [];
  private failures: Failure[] = [];
  private missed = 0;
  /** The server may have events under the lease that are not here. */
  private isUnsure = false;
  private syncAt = Infinity;
  private expiresAt = Infinity;
  private claimAt = 0;
  private errors = 0;

  constructor(readonly handler: Handler, readonly node: Node) {
    handler.onRoom.push(() => { this.bell.ring(); });
  }

  async run(): Promise<void> {
    for (;;) {
      const time = now();
      const hasNews = this.done.length + this.failures.length > 0;
      const isLast = time > this.stopAt || (this.handler.isStopping && this.lines.size === 0);
      const sync = this.isUnsure || time > this.syncAt;
      const room = (this.mayHaveWork || hasNews) && time >= this.claimAt ? this.handler.room() : 0;

      if (time > this.stopAt) this.abandon();
      if (isLast || (time > this.syncAt && this.lines.size === 0 && !hasNews)) {
        const isReleased = await this.exchange(-1, sync);
        if (isLast && (isReleased || !hasNews || time > this.stopAt)) return;
      } else if (room > 0 || hasNews || sync) {
        await this.exchange(room, sync);
      } else {
        await this.bell.wait();
        if (this.lines.size > 0) await setImmediate(); // more jobs may be about to end
      }
    }
  }

  expire(time: number): boolean {
    if (time <= this.expiresAt) return false;
    if (this.lines.size > 0) this.report(new LeaseLostError('SR005', 'the lease could not be extended in time'));
    this.abandon();
    return true;
  }

  acknowledge(rows: Row[]): void {
    if (this.handler.options.transaction) this.mayHaveWork = true;
    else for (const row of rows) this.done.push(row[0]);
  }

  fail([seq]: Row, error: unknown): void {
    this.failures.push(error instanceof Snooze
      ? { seq, seconds: Math.max(0, error.seconds) }
      : { seq, error: describe(error), final: error instanceof GiveUp });

    // Its transaction may have committed after all.
    if (this.handler.options.transaction) this.isUnsure = true;
  }

  forget(line: Line, early: boolean): void {
    this.lines.delete(line.key);
    this.isUnsure ||= early;
  }

  report(error: unknown, rows: Row[] = []): void {
    const events = rows.length === 1 ? `, event ${String(rows[0]?.[0])}` : rows.length > 1 ? `, batch of ${String(rows.length)}` : '';
    report(this.node.onError, error, `${this.handler.stream}/${this.handler.consumer}${events}`);
  }

  async transact(job: Job, work: () => unknown): Promise<void> {
    const link = this.node.spareLinks.pop() ?? this.node.newLink();
    const seqs = array(job.rows.map((row) => row[0]));
    // An acknowledgement keeps its keys until the transaction ends, so a process that stops there must lose it.
    const idle = Math.min(Math.round(this.node.leaseSeconds * 1000), 2 ** 31 - 1);
    const ack = `CLOSE ${GUARD}; SET LOCAL idle_in_transaction_session_timeout = ${String(idle)};
      SELECT ${call('ack_events', this.handler.stream, this.handler.consumer, this.lease, seqs)}`;
    try {
      // Trouble with a connection is no attempt of the event's.
      for (let errors = 0; !await link.run(BEGIN).catch((error: unknown) => { this.report(error); }); errors++) {
        await sleep(backoff(errors) * 1000, undefined, { signal: job.signal });
      }
      job.connection = link.client;
      if (!job.isCancelled) await work();
      if (job.isCancelled || (await link.run<[number]>(ack))[0]?.[0] !== job.rows.length) {
        throw new LeaseLostError('SR005', 'the events are done already');
      }
      await link.run('COMMIT');
    } catch (error) {
      if (link.client) await link.run('ROLLBACK').catch(() => undefined);
      throw error;
    } finally {
      job.connection = undefined;
      this.node.spareLinks.push(link);
    }
  }

  /** Gives up all events.  A busy line stays, so that its key has no second job before the first has ended. */
  private abandon(): void {
    this.expiresAt = Infinity;
    this.isUnsure = true;
    this.handler.dropReady((line) => line.source === this);
    for (const line of this.lines.values()) {
      this.handler.events -= line.rows.length;
      line.rows = [];
      line.job?.cancel();
    }
    this.bell.ring();
  }

  /** `room` is as for the server's function.  Resolves to whether the call succeeded. */
  private async exchange(room: number, sync: boolean): Promise<boolean> {
    const { done, failures, handler, node } = this;
    const inHand = sync ? array([...this.lines.values()].flatMap((line) => line.rows.map((row) => row[0]))) : null;
    const sentAt = now();
    this.done = [];
    this.failures = [];
    this.isUnsure = false;
    let rows;
    try {
      rows = await node.commands.transact<Row>(select('client_exchange', handler.stream, handler.consumer, this.name, this.lease,
        node.leaseSeconds, array(done), failures.length > 0 ? JSON.stringify(failures) : null, inHand, room, handler.perKey()));
    } catch (error) {
      this.done = done.concat(this.done);
      this.failures = failures.concat(this.failures);
      await this.recover(error, room > 0);
      return false;
    }

    this.lease = room < 0 ? null : this.lease ?? rows[0]?.[10] ?? null;
    this.expiresAt = this.lease === null ? Infinity : sentAt + node.leaseSeconds;
    if (sync || this.lease === null || this.syncAt === Infinity) this.syncAt = this.expiresAt - node.leaseSeconds * 2 / 3;
    if (room > 0) {
      this.errors = 0;
      this.mayHaveWork = rows.length === room;
      this.accept(rows);
      node.watcher.ring();
    }
    return true;
  }

  /** If the claim is what fails, as at a gap, the news must get through without it. */
  private async recover(error: unknown, hasClaimed: boolean): Promise<void> {
    const seconds = Math.min(backoff(this.errors++), this.node.leaseSeconds / 6);
    this.report(error);
    this.isUnsure = this.mayHaveWork = true;
    if (error instanceof LeaseLostError || error instanceof UnknownPositionError) {
      this.abandon();
      this.lease = null;
      this.syncAt = Infinity;
      this.done = [];
      this.failures = [];
    }
    this.claimAt = now() + seconds;
    if (!hasClaimed) await sleep(this.handler.isStopping ? 50 : seconds * 1000);
  }

  private accept(rows: Row[]): void {
    const time = now();
    for (const row of rows) {
      this.missed += row[6];
      if (row[4] === null && !this.handler.options.erased) {
        this.done.push(row[0]);
        continue;
      }
      row[6] = this.missed;
      this.missed = 0;
      const key = row[2] ?? row[0];
      this.handler.events++;
      if (this.lines.get(key)?.rows.push(row)) continue;
      const line: Line = { source: this, key, rows: [row], job: undefined, taken: 0, suspects: 0, readySince: 0 };
      this.lines.set(key, line);
      this.handler.lines++;
      this.handler.offer(line, time);
    }
    this.handler.review(time, Infinity);
    this.handler.start();
  }
}

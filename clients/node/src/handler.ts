// The slots of one function, and the events that wait for them.
//
// The events that a worker has of one key are a line.  A line is ready, or busy
// with a job, so its events are done in order and no slot waits for a key.

import { setImmediate } from 'node:timers/promises';
import type { ClientBase } from 'pg';

import { now } from './bell';
import { Snooze } from './errors';
import { toEvent, withTraceparent, type Event, type Row } from './event';

/** Events are claimed ahead only as far as they can be done in this time. */
const HORIZON_SECONDS = 0.02;
const MAX_AHEAD = 4000;
const MAX_CLAIM = 1000;
const MAX_PER_KEY = 100;

/** A line that has waited this long for a slot goes back, as another worker may have one. */
const PATIENCE_SECONDS = 0.2;

/** Jobs that never wait would otherwise keep the event loop from the sockets. */
const SLICE_SECONDS = 0.002;

export interface HandleOptions {
  /** How many calls may be under way at once.  The default is 1. */
  concurrency?: number;
  /** Call the function in the transaction that acknowledges its events.  Each call then takes a connection. */
  transaction?: boolean;
  /** Call it with erased events too.  By default they are acknowledged unseen. */
  erased?: boolean;
}

export interface Context {
  /** Aborted once the events are no longer this worker's. */
  readonly signal: AbortSignal;
  /** The connection of the transaction, under `transaction: true`. */
  readonly db: ClientBase;
}

/** @internal Where a line's events have come from. */
export interface Source {
  /** Has it just given its events up, as its lease has run out? */
  expire(time: number): boolean;
  transact(job: Job, work: () => unknown): Promise<void>;
  acknowledge(rows: Row[]): void;
  fail(row: Row, error: unknown): void;
  report(error: unknown, rows: Row[]): void;
  /** The line is empty.  With `early`, it had events that are to go back. */
  forget(line: Line, early: boolean): void;
}

/** @internal */
export interface Line {
  readonly source: Source;
  readonly key: string | number;
  rows: Row[];
  /** The job that has its first `taken` rows. */
  job: Job | undefined;
  taken: number;
  /** How many of its first rows were in a batch that failed. */
  suspects: number;
  readySince: number;
}

/** An event that has failed before has a job to itself, so that it fails no others. */
const isAlone = (line: Line): boolean => line.suspects > 0 || (line.rows[0]?.[9] ?? 1) > 1;

/** @internal One call of the function. */
export class Job implements Context {
  connection: ClientBase | undefined;
  isCancelled = false;
  private controller: AbortController | undefined;

  constructor(readonly lines: Line[], readonly rows: Row[]) {}

  get signal(): AbortSignal {
    this.controller ??= new AbortController();
    if (this.isCancelled) this.controller.abort();
    return this.controller.signal;
  }

  get db(): ClientBase {
    if (this.connection === undefined) throw new TypeError('a function has a db only under transaction: true, and until it ends');
    return this.connection;
  }

  cancel(): void {
    this.isCancelled = true;
    this.controller?.abort();
  }
}

/** @internal */
export class Handler {
  isStopping = false;
  /** Of all its sources. */
  events = 0;
  lines = 0;
  /** Called when there may be room for more. */
  readonly onRoom: (() => void)[] = [];

  private readonly slots: number;
  private ready: Line[] = [];
  private next = 0;
  private running = 0;
  private eventSeconds = HORIZON_SECONDS;
  private sliceEnd = 0;
  private breath: Promise<void> | undefined;

  constructor(
    readonly stream: string,
    readonly consumer: string,
    private readonly work: (events: Event[], context: Context) => unknown,
    readonly batch: number,
    readonly options: HandleOptions,
  ) {
    this.slots = options.concurrency ?? 1;
    if (![this.slots, batch].every((count) => Number.isInteger(count) && count > 0)) {
      throw new RangeError('concurrency and size must be whole numbers above 0');
    }
  }

  /** How many more events it could use.  One key's long line must not leave the other slots empty. */
  room(): number {
    const ahead = Math.min(MAX_AHEAD, Math.floor(this.slots * HORIZON_SECONDS / this.eventSeconds));
    const wanted = Math.max(this.slots * this.batch + ahead - this.events, (this.slots - this.lines) * this.batch);
    return this.isStopping ? 0 : Math.max(0, Math.min(wanted, Math.max(MAX_CLAIM, this.batch)));
  }

  perKey(): number {
    return Math.max(this.batch, Math.min(MAX_PER_KEY, Math.floor(HORIZON_SECONDS / this.eventSeconds)));
  }

  offer(line: Line, time: number): void {
    line.readySince = time;
    this.ready.push(line);
  }

  /** Gives each ready line a slot, while there are any. */
  start(): void {
    if (this.next >= 1024 && 2 * this.next >= this.ready.length) this.dropReady(() => false);
    while (this.running < this.slots && this.next < this.ready.length) void this.fillSlot();
  }

  /** Hands back the lines that wait in vain, but for `spare`, by which claims on several nodes may overshoot. */
  review(time: number, spare: number): void {
    if (this.isStopping) {
      this.dropReady(() => true);
    } else if ((this.ready[this.next + spare]?.readySince ?? time) < time - PATIENCE_SECONDS) {
      this.eventSeconds = Math.max(this.eventSeconds, PATIENCE_SECONDS * this.slots);
      this.dropReady((_line, place) => place >= spare);
    }
  }

  /** Gives up the ready lines that pass a test. */
  dropReady(test: (line: Line, place: number) => boolean): void {
    this.ready = this.ready.slice(this.next).filter((line, place) => {
      const goes = test(line, place);
      if (goes) this.drop(line, true);
      return !goes;
    });
    this.next = 0;
  }

  /** The call itself.  A batch has no one trace. */
  invoke(rows: Row[], context: Context): unknown {
    const events = rows.map(toEvent);
    const traceparent = events.length === 1 ? events[0]?.headers.traceparent : undefined;
    return traceparent === undefined ? this.work(events, context) : withTraceparent(traceparent, () => this.work(events, context));
  }

  private drop(line: Line, early: boolean): void {
    this.events -= line.rows.length;
    this.lines--;
    line.source.forget(line, early && line.rows.length > 0);
  }

  private take(time: number): Job | undefined {
    const first = this.ready[this.next];
    if (first === undefined) return undefined;
    if (first.source.expire(time)) return this.take(time);
    const size = isAlone(first) ? 1 : this.batch;
    const job = first.job = new Job([first], first.rows.slice(0, size));
    first.taken = job.rows.length;
    for (let line; (line = this.ready[++this.next]) && job.rows.length < size && line.source === first.source && !isAlone(line);) {
      line.job = job;
      line.taken = Math.min(line.rows.length, size - job.rows.length);
      job.lines.push(line);
      for (const row of line.rows.slice(0, line.taken)) job.rows.push(row);
    }
    return job;
  }

  private async fillSlot(): Promise<void> {
    this.running++;
    for (let began = now(), job; (job = this.take(began));) {
      const { rows } = job;
      const { source } = job.lines[0] as Line;
      let failure: { error: unknown } | undefined;
      try {
        await (this.options.transaction ? source.transact(job, this.invoke.bind(this, rows, job)) : this.invoke(rows, job));
      } catch (error) {
        failure = { error };
        if (!job.isCancelled && !(error instanceof Snooze)) source.report(error, rows);
      }
      const ended = now();
      this.eventSeconds += ((ended - began) / rows.length + 1e-7 - this.eventSeconds) / 8;
      this.finish(job, source, failure, ended);
      if (ended > this.sliceEnd) await this.breathe();
      else if (job.lines.length > 1) this.start();
      began = ended > this.sliceEnd - SLICE_SECONDS ? ended : now();
    }
    this.running--;
  }

  private async breathe(): Promise<void> {
    await (this.breath ??= setImmediate().then(() => {
      this.breath = undefined;
      this.sliceEnd = now() + SLICE_SECONDS;
      this.start();
    }));
  }

  private finish(job: Job, source: Source, failure: { error: unknown } | undefined, time: number): void {
    for (const line of job.lines) {
      line.job = undefined;
      if (job.isCancelled) {
        line.suspects = 0;
      } else if (failure === undefined) {
        for (let count = 0; count < line.taken; count++) line.rows.shift();
        line.suspects = Math.max(0, line.suspects - 1);
        this.events -= line.taken;
      } else if (job.rows.length > 1 && !(failure.error instanceof Snooze)) {
        line.suspects = line.taken;
      } else {
        // The server takes the key's later events back too.
        source.fail(line.rows[0] as Row, failure.error);
        this.drop(line, false);
        continue;
      }
      if (line.rows.length === 0 || this.isStopping) this.drop(line, true);
      else this.offer(line, time);
    }
    if (!job.isCancelled && failure === undefined) source.acknowledge(job.rows);
    for (const listener of this.onRoom) listener();
  }
}

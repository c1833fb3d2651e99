import type { ClientBase } from 'pg';

import { Bell, now, untilSignal } from './bell';
import { report, type ErrorListener } from './errors';
import type { Event } from './event';
import { Handler, Job, type Context, type HandleOptions } from './handler';
import { Lane, type Node } from './lane';
import { backoff, call, Link, WAIT_SECONDS, type Database } from './link';
import { checkFunction, checkOptions } from './options';
import { askRows, type Db } from './query';

const TICK_SECONDS = 0.05;

/** A wait cannot be added to, so one that leaves some lanes out is short. */
const SHORT_WAIT_SECONDS = 0.02;
const CLAIM_SECONDS = 0.005;

/** How long after the grace it tries to hand events back. */
const RELEASE_SECONDS = 2;

export interface WorkerOptions {
  /** By default, PGHOST and the like say. */
  database?: Database;
  /** In its place, for Citus: every node. */
  nodes?: Database[];
  /** How long its events wait for another worker if this one dies.  The default is 30. */
  leaseSeconds?: number;
  /** How long jobs may go on after `stop`.  The default is 25. */
  graceSeconds?: number;
  /** How long the server may take to answer.  The default is 15. */
  timeoutSeconds?: number;
  /** By default, errors are printed. */
  onError?: ErrorListener;
}

const textArray = (values: (string | number)[]): string =>
  `{${values.map((value) => `"${String(value).replace(/["\\]/g, '\\$&')}"`).join()}}`;

/** Calls functions with the events of shared consumers, over two connections to each node. */
export class Worker {
  private readonly handlers: Handler[] = [];
  private lanes: Lane[] = [];
  private isRunning = false;

  constructor(private readonly options: WorkerOptions = {}) {
    checkOptions(options, 'database, nodes, leaseSeconds, graceSeconds, timeoutSeconds, onError');
    for (const database of options.nodes ?? [options.database]) new Link(database).close();
    if (!((options.leaseSeconds ?? 30) >= 0.5)) throw new RangeError('leaseSeconds must be at least 0.5');
    if (options.nodes?.length === 0 || (options.nodes && options.database)) throw new TypeError('give either a database or some nodes');
  }

  /** Returning acknowledges the event, and throwing has it tried again. */
  handle<Payload = unknown>(
    stream: string, consumer: string, work: (event: Event<Payload>, context: Context) => unknown, options: HandleOptions = {},
  ): this {
    checkFunction(work, 'the third argument');
    checkOptions(options, 'concurrency, transaction, erased');
    return this.add(new Handler(stream, consumer, (events, context) => work(events[0] as Event<Payload>, context), 1, options));
  }

  /** The same with up to `size` events at a time, by default 100.  Those of a batch that fails are then tried singly. */
  handleBatches<Payload = unknown>(
    stream: string, consumer: string, work: (events: Event<Payload>[], context: Context) => unknown,
    options: HandleOptions & { size?: number } = {},
  ): this {
    checkFunction(work, 'the third argument');
    checkOptions(options, 'size, concurrency, transaction, erased');
    return this.add(new Handler(stream, consumer, work as (events: Event[]) => unknown, options.size ?? 100, options));
  }

  /** Resolves after `stop`, SIGTERM or SIGINT, once all events are done or handed back. */
  async run(): Promise<void> {
    if (this.isRunning || this.handlers.length === 0) {
      throw new TypeError('a worker runs once, after it has been given a function');
    }
    const databases = this.options.nodes ?? [this.options.database];
    const ticker = setInterval(() => {
      const time = now();
      for (const handler of this.handlers) handler.review(time, databases.length - 1);
      for (const lane of this.lanes) {
        if (time > lane.stopAt + RELEASE_SECONDS) lane.node.commands.close();
        lane.expire(time);
        lane.bell.ring();
      }
    }, TICK_SECONDS * 1000);
    this.isRunning = true;
    await untilSignal(() => { this.stop(); }, () => Promise.all(databases.map((database) => this.serve(database))));
    clearInterval(ticker);
  }

  /** Claims no more.  Jobs that outlast `graceSeconds` are cancelled. */
  stop(): void {
    for (const handler of this.handlers) {
      handler.isStopping = true;
      handler.review(now(), 0);
    }
    for (const lane of this.lanes) {
      lane.stopAt = Math.min(lane.stopAt, now() + (this.options.graceSeconds ?? 25));
      lane.bell.ring();
    }
  }

  /**
   * For tests: calls the functions with what the transaction has published since the last such call, and
   * with what they publish in turn.  An error is thrown, not retried.  Resolves to the number of events.
   */
  async runPending(db: Db): Promise<number> {
    const context = Object.assign(new Job([], []), { connection: db as ClientBase });
    let count = 0;
    for (let before = -1; before < count;) {
      before = count;
      for (const handler of this.handlers) {
        const rows = await askRows(db, 'client_pending(?::text, ?::text)', [handler.stream, handler.consumer]);
        count += rows.length;
        while (rows.length > 0) await handler.invoke(rows.splice(0, handler.batch), context);
      }
    }
    return count;
  }

  private add(handler: Handler): this {
    if (this.isRunning) throw new TypeError('the worker is running already');
    this.handlers.push(handler);
    return this;
  }

  private async serve(database: Database | undefined): Promise<void> {
    const { leaseSeconds = 30, timeoutSeconds, onError } = this.options;
    const links: Link[] = [];
    const newLink = (): Link => links[links.length] = new Link(database, timeoutSeconds);
    const node: Node = { commands: newLink(), spareLinks: [], watcher: new Bell(), leaseSeconds, onError, newLink };
    const waits = newLink();
    const lanes = this.handlers.map((handler) => new Lane(handler, node));
    this.lanes = this.lanes.concat(lanes);

    const watching = this.watch(lanes, waits, node.watcher);
    await Promise.all(lanes.map((lane) => lane.run()));
    for (const link of links) link.close();
    node.watcher.ring();
    await watching;
  }

  /** Waits in the server for the lanes that have run dry. */
  private async watch(lanes: Lane[], link: Link, bell: Bell): Promise<void> {
    const isStopping = (): boolean => lanes.some((lane) => lane.handler.isStopping);
    for (let errors = 0; !isStopping();) {
      const idle = lanes.filter((lane) => !lane.mayHaveWork);
      if (idle.length === 0) {
        await bell.wait();
        continue;
      }
      let ready;
      try {
        [[ready]] = await link.transact(`SELECT ${call('client_wait',
          textArray(idle.map((lane) => lane.handler.stream)), textArray(idle.map((lane) => lane.handler.consumer)),
          idle.length < lanes.length ? SHORT_WAIT_SECONDS : WAIT_SECONDS, textArray(idle.map((lane) => lane.lease ?? 0)))}`) as [[string]];
        errors = 0;
      } catch (error) {
        // Each lane now finds out for itself whether the trouble is its own.
        if (isStopping()) return;
        report(this.options.onError, error, 'waiting for events');
        await bell.wait(backoff(errors++));
      }
      for (const [place, lane] of idle.entries()) {
        lane.mayHaveWork ||= ready?.[place] !== '0';
        lane.bell.ring();
      }
      if (lanes.some((lane) => lane.mayHaveWork)) await bell.wait(CLAIM_SECONDS);
    }
  }
}

import { Bell } from './bell';
import { label } from './calls';
import { GapError, report, UnknownPositionError, type ErrorListener } from './errors';
import { toEvent, type Event, type Headers, type Key, type Row } from './event';
import { stringify } from './json';
import { backoff, call, isLasting, Link, select, WAIT_SECONDS, type Database } from './link';
import { checkOptions } from './options';
import { askRows, type Db } from './query';

const PAGE_EVENTS = 1000;

export interface Filter {
  /** Only events with one of these keys. */
  keys?: Key[];
  /** Only events with all these members. */
  headers?: Headers;
}

export interface Page<Payload = unknown> {
  events: Event<Payload>[];
  /** Where to go on from, which is past any unwanted events, and past the gap. */
  position: number;
  gap?: GapError | UnknownPositionError;
}

export interface ReaderOptions extends Filter {
  database?: Database;
  /** A position, a time or 'latest'.  The default is to begin with the oldest event. */
  after?: number | Date | 'latest';
  /** Hears of a gap, after which the reader goes on.  By default that error is thrown. */
  onGap?: (gap: GapError | UnknownPositionError) => unknown;
  /** Hears of trouble with the connection, which the reader outlasts.  By default it is printed. */
  onError?: ErrorListener;
  /** How long the server may take to answer.  The default is 15. */
  timeoutSeconds?: number;
}

function filterValues({ keys, headers }: Filter): [string | null, string | null] {
  if (keys !== undefined && !Array.isArray(keys)) throw new TypeError('keys must be an array');
  return [keys ? stringify(keys.map(label)) : null, headers ? stringify(headers) : null];
}

function toPage<Payload>(rows: Row[]): Page<Payload> {
  const [position, , sqlstate, kind, message, , missed] = rows.pop() as Row;
  const page = { events: rows.map(toEvent) as Event<Payload>[], position: Math.max(position, rows.at(-1)?.[0] ?? 0) };
  if (kind === 'end') return page;
  const gap = sqlstate === 'SR001'
    ? Object.assign(new GapError(sqlstate, message ?? ''), { missed })
    : new UnknownPositionError('SR002', message ?? '');
  return { ...page, gap };
}

/** Reads the events after a position on a connection of yours, and waits for none. */
export async function readPage<Payload = unknown>(
  db: Db, stream: string, after: number, options: Filter & { maxEvents?: number } = {},
): Promise<Page<Payload>> {
  checkOptions(options, 'keys, headers, maxEvents');
  return toPage(await askRows(db, 'client_read(?::text, ?::text::bigint, NULL, ?::text, ?::text, ?::text::integer)',
    [stream, String(after), ...filterValues(options), String(options.maxEvents ?? PAGE_EVENTS)]));
}

/** Follows a stream, with no consumer.  It has a connection for as long as a loop is over it. */
export class Reader<Payload = unknown> implements AsyncIterable<Event<Payload>> {
  /** What to give as `after` to go on from here.  It is past the event in hand, and also moves while none is wanted. */
  position: number | undefined;

  private readonly link: Link;
  private readonly bell = new Bell();
  private isStopped = false;

  constructor(readonly stream: string, private readonly options: ReaderOptions = {}) {
    checkOptions(options, 'database, after, keys, headers, onGap, onError, timeoutSeconds');
    const { after } = options;
    this.link = new Link(options.database, options.timeoutSeconds, false);
    this.position = after === undefined || after === 'latest' || after instanceof Date ? undefined : after;
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Event<Payload>> {
    try {
      for (let page; (page = await this.fetch());) {
        for (const event of page.events) {
          if (this.isStopped) return;
          this.position = event.seq;
          yield event;
        }
        if (page.gap && !this.options.onGap) throw page.gap;
        if (page.gap) await this.options.onGap?.(page.gap);
        this.position = page.position;
      }
    } finally {
      this.link.close();
    }
  }

  /** Ends the loop. */
  stop(): void {
    this.isStopped = true;
    this.link.close();
    this.bell.ring();
  }

  private async fetch(): Promise<Page<Payload> | undefined> {
    const { stream, link, options: { after, onError } } = this;
    const filter = filterValues(this.options);
    for (let errors = 0, mayWait = true; !this.isStopped; errors++) {
      try {
        if (after === 'latest') this.position ??= (await link.transact<[number]>(select('last_seq', stream)))[0]?.[0];
        const since = this.position === undefined && after instanceof Date ? after.toISOString() : null;
        const wait = mayWait && this.position !== undefined ? `SELECT ${call('wait', stream, this.position, WAIT_SECONDS, ...filter)};` : '';
        return toPage(await link.transact<Row>(wait + select('client_read', stream, this.position, since, ...filter, PAGE_EVENTS)));
      } catch (error) {
        if (isLasting(error)) throw error;
        mayWait = !(error instanceof UnknownPositionError); // the read says where to go on
        if (mayWait && !(this.isStopped as boolean)) {
          report(onError, error, `reading ${stream}`);
          await this.bell.wait(backoff(errors));
        }
      }
    }
    return undefined;
  }
}

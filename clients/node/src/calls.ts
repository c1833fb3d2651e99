// What an application does in its own transaction.

import { currentTraceparent, toEvent, type Event, type Headers, type Key } from './event';
import { stringify } from './json';
import { checkOptions } from './options';
import { ask, askRows, type Db } from './query';

export interface PublishOptions {
  key?: Key | null;
  dedupeId?: Key | null;
  headers?: Headers;
}

export interface ScheduleOptions extends Omit<PublishOptions, 'dedupeId'> {
  id?: Key | null;
  /** With false, an event that waits under the id stays. */
  replace?: boolean;
}

/** @internal */
export function label(key: Key | null | undefined): string | null {
  if (key === null || key === undefined) return null;
  if (!['string', 'number', 'bigint'].includes(typeof key) || (typeof key === 'number' && !(Math.abs(key) <= Number.MAX_SAFE_INTEGER))) {
    throw new TypeError('a key or an id must be a string, a bigint, or a number that is exact');
  }
  return String(key);
}

function traced(headers: Headers | undefined): Headers | null {
  const traceparent = currentTraceparent();
  return traceparent === undefined ? headers ?? null : { traceparent, ...headers };
}

function headersText(headers: Headers | undefined): string | null {
  const all = traced(headers);
  return all && stringify(all);
}

/** The arguments for the stream and the payload, and their values.  Only the server knows whether a string is to be JSON. */
function firstArguments(stream: string, payload: unknown): [string, ...string[]] {
  if (payload instanceof Uint8Array) return ["?::text, decode(?::text, 'hex')", stream, Buffer.from(payload).toString('hex')];
  if (typeof payload === 'string') return ['?::text, stream_ring.client_string(?::text, ?::text)', stream, stream, payload];
  return ['?::text, ?::text', stream, stringify(payload)];
}

/** Publishes an event when the transaction commits. */
export async function publish(db: Db, stream: string, payload: unknown, options: PublishOptions = {}): Promise<void> {
  checkOptions(options, 'key, dedupeId, headers');
  const [first, ...values] = firstArguments(stream, payload);
  await ask(db, `SELECT stream_ring.publish(${first}, ?::text, ?::text, ?::text::jsonb)::text AS result`,
    [...values, label(options.key), label(options.dedupeId), headersText(options.headers)]);
}

/** Publishes many events to a json stream in one call.  Resolves to how many were no repeats. */
export async function publishBatch(db: Db, stream: string, events: (PublishOptions & { payload: unknown })[]): Promise<number> {
  const list = (values: unknown[]): string | null => (values.some((value) => value !== null) ? stringify(values) : null);
  for (const event of events) checkOptions(event, 'payload, key, dedupeId, headers');
  if (events.some(({ payload }) => payload === undefined)) throw new TypeError('each event of a batch must have a payload');
  return Number(await ask(db,
    'SELECT stream_ring.publish_batch(?::text, ?::text::json, ?::text, ?::text, ?::text::jsonb)::text AS result',
    [stream, stringify(events.map((event) => event.payload)), list(events.map((event) => label(event.key))),
      list(events.map((event) => label(event.dedupeId))), list(events.map((event) => traced(event.headers)))]));
}

/** Has the server publish an event at a time, or in so many seconds.  Resolves to whether this event now waits. */
export async function schedule(
  db: Db, stream: string, payload: unknown, when: Date | number, options: ScheduleOptions = {},
): Promise<boolean> {
  checkOptions(options, 'key, id, headers, replace');
  if (!(when instanceof Date || when < 1e9)) throw new TypeError('when must be a Date, or seconds from now');
  const [first, ...values] = firstArguments(stream, payload);
  const dueAt = when instanceof Date ? '?::text::timestamptz' : 'clock_timestamp() + make_interval(secs => ?::text::float8)';
  return await ask(db,
    `SELECT stream_ring.schedule(${first}, ${dueAt}, ?::text, ?::text, ?::text::jsonb, ?::text::boolean)::text AS result`,
    [...values, when instanceof Date ? when.toISOString() : when.toString(), label(options.key), label(options.id),
      headersText(options.headers), String(options.replace ?? true)]) === 'true';
}

/** Cancels a scheduled event.  Resolves to whether it was still waiting. */
export async function unschedule(db: Db, stream: string, id: Key): Promise<boolean> {
  return await ask(db, 'SELECT stream_ring.unschedule(?::text, ?::text)::text AS result', [stream, label(id)]) === 'true';
}

/** For tests: what the transaction has published so far, numbered from 1. */
export async function pending<Payload = unknown>(db: Db, stream: string): Promise<Event<Payload>[]> {
  return (await askRows(db, 'client_pending(?::text, NULL)', [stream])).map(toEvent) as Event<Payload>[];
}

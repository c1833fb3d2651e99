import { AsyncLocalStorage } from 'node:async_hooks';

import { parse } from './json';

export type Key = string | number | bigint;
export type Headers = Record<string, unknown>;

export interface Event<Payload = unknown> {
  seq: number;
  publishedAt: Date;
  key: string | null;
  /** Parsed JSON, a string or a Buffer, by the stream's payload_type.  It is null if the event has been erased. */
  payload: Payload;
  /** A JSON payload as it was published. */
  text: string | null;
  erased: boolean;
  headers: Headers;
  /** How many events were lost before this one, for a consumer with on_gap => 'skip'. */
  missed: number;
  txn: number;
  lastInTxn: boolean;
  /** 1 the first time that a worker gets it. */
  attempt: number;
}

/** @internal As the server's functions return it.  Only a claim has the last two. */
export type Row = [
  seq: number, publishedAt: number, key: string | null, kind: string, payload: string | null, headers: string | null,
  missed: number, txn: number, lastInTxn: boolean, attempt?: number, lease?: number,
];

/** @internal */
export function toEvent(row: Row): Event {
  const kind = row[3];
  const text = row[4];
  return {
    seq: row[0],
    publishedAt: new Date(row[1] * 1000),
    key: row[2],
    payload: text === null || kind === 'text' ? text : kind === 'json' ? parse(text) : Buffer.from(text, 'hex'),
    text: kind === 'bytea' ? null : text,
    erased: text === null,
    headers: row[5] === null ? {} : parse(row[5]) as Headers,
    missed: row[6],
    txn: row[7],
    lastInTxn: row[8],
    attempt: row[9] ?? 1,
  };
}

const trace = new AsyncLocalStorage<string>();

/** The header `traceparent` that events get here: in a worker's function, that of its event. */
export function currentTraceparent(): string | undefined {
  return trace.getStore();
}

/** Runs `work` so that all that it publishes has that header.  Any value but a string changes nothing. */
export function withTraceparent<Result>(traceparent: unknown, work: () => Result): Result {
  return typeof traceparent === 'string' ? trace.run(traceparent, work) : work();
}

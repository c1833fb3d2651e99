// Statements on a connection of the caller's.  Every parameter is a string or
// null, and the result is one string, so that no driver converts anything.

import { typedError } from './errors';
import type { Row } from './event';

/** Runs a tagged template as a statement, and resolves to its rows or to an object that has `rows`. */
export type Tag = (strings: TemplateStringsArray, ...values: (string | null)[]) => PromiseLike<unknown>;

/** A client or pool of node-postgres, or a Tag for an ORM's transaction. */
export type Db = Tag | { query(text: string, values: (string | null)[]): PromiseLike<unknown> };

/** @internal The statement has a `?` for each value, and one column, called `result`. */
export async function ask(db: Db, statement: string, values: (string | null)[]): Promise<string> {
  const strings = statement.split('?');
  let reply;
  try {
    reply = await (typeof db === 'function'
      ? db(Object.assign(strings, { raw: [...strings] }), ...values)
      : db.query(strings.reduce((text, next, place) => `${text}$${String(place)}${next}`), values));
  } catch (error) {
    throw typedError(error);
  }
  const [row] = (Array.isArray(reply) ? reply : (reply as { rows: unknown }).rows) as [{ result: string }];
  return row.result;
}

/** @internal The rows of a function that returns events. */
export async function askRows(db: Db, call: string, values: (string | null)[]): Promise<Row[]> {
  const json = await ask(db, `SELECT coalesce(json_agg(e), '[]')::text AS result FROM stream_ring.${call} e`, values);
  return (JSON.parse(json) as object[]).map((row) => Object.values(row) as Row);
}

import { inspect } from 'node:util';

/** An error that is particular to streams.  All others are the driver's own. */
export class StreamRingError extends Error {
  override readonly name = this.constructor.name;

  constructor(readonly sqlstate: string, message: string, readonly hint?: string, options?: ErrorOptions) {
    super(message, options);
  }
}

/** SR001: events after the position are lost.  A reader is told how many. */
export class GapError extends StreamRingError {
  missed?: number;
}
/** SR002: the stream never had that position. */
export class UnknownPositionError extends StreamRingError {}
/** SR003 */
export class StreamFullError extends StreamRingError {}
/** SR004 */
export class OutOfMemoryError extends StreamRingError {}
/** SR005 */
export class LeaseLostError extends StreamRingError {}

const TYPES = new Map<unknown, typeof StreamRingError>(Object.entries({
  SR001: GapError, SR002: UnknownPositionError, SR003: StreamFullError, SR004: OutOfMemoryError, SR005: LeaseLostError,
}));

/** Where drivers and ORMs keep the server's error. */
interface Wrapper {
  code?: string;
  message?: string;
  hint?: string;
  cause?: Wrapper;
  meta?: Wrapper;
  driverAdapterError?: Wrapper;
}

/** The StreamRingError that a driver's error stands for, or else that error.  It is for those that a commit throws. */
export function typedError(error: unknown): unknown {
  if (error instanceof StreamRingError) return error;
  let inner = error as Wrapper | undefined;
  for (let depth = 0; inner && depth < 8; depth++) {
    const Type = TYPES.get(inner.code);
    if (Type) return new Type(inner.code ?? '', inner.message ?? '', inner.hint, { cause: error });
    inner = inner.driverAdapterError ?? inner.meta ?? inner.cause;
  }
  return error;
}

/** Thrown by a worker's function: the event comes again after that long, with no attempt used. */
export class Snooze extends Error {
  override readonly name = 'Snooze';

  constructor(readonly seconds: number) {
    super(`snoozed for ${String(seconds)} seconds`);
    if (!(seconds <= 1e9)) throw new RangeError(`cannot snooze for ${String(seconds)} seconds`);
  }
}

/** Thrown by a worker's function: the event is out of attempts at once. */
export class GiveUp extends Error {
  override readonly name = 'GiveUp';
}

/** Hears of each error that the library carries on after.  `where` names the work. */
export type ErrorListener = (error: unknown, where: string) => unknown;

/** @internal */
export function report(listener: ErrorListener | undefined, error: unknown, where: string): void {
  const print = (failure: unknown): void => {
    // The stack of the server's error, or of a socket's, says nothing.
    const { code, sqlstate, message, hint } = (failure ?? {}) as Wrapper & { sqlstate?: string };
    const isOwn = (code ?? sqlstate) !== undefined && !/, (?:event|batch|key) /.test(where);
    console.error(`stream-ring: ${where}:`, ...(isOwn ? [code ?? sqlstate, message, hint ?? ''] : [failure]));
  };
  if (listener === undefined) print(error);
  else Promise.resolve().then(() => listener(error, where)).catch(print);
}

/** @internal An error as the server is to keep it, in hex, since its text may be any. */
export function describe(error: unknown): string {
  const brief = (thrown: unknown): string => (thrown instanceof Error ? `${thrown.name}: ${thrown.message}` : inspect(thrown));
  const cause = error instanceof Error && error.cause !== undefined ? ` (${brief(error.cause)})` : '';
  return Buffer.from((brief(error) + cause).slice(0, 1000)).toString('hex');
}

export { pending, publish, publishBatch, schedule, unschedule } from './calls';
export type { PublishOptions, ScheduleOptions } from './calls';
export {
  GapError, GiveUp, LeaseLostError, OutOfMemoryError, Snooze, StreamFullError, StreamRingError, typedError, UnknownPositionError,
} from './errors';
export type { ErrorListener } from './errors';
export { currentTraceparent, withTraceparent } from './event';
export type { Event, Headers, Key } from './event';
export type { Context, HandleOptions } from './handler';
export { Decimal, parse, stringify } from './json';
export type { Database } from './link';
export { Mirror } from './mirror';
export type { MirrorOptions, Store } from './mirror';
export type { Db, Tag } from './query';
export { Reader, readPage } from './reader';
export type { Filter, Page, ReaderOptions } from './reader';
export { Worker } from './worker';
export type { WorkerOptions } from './worker';

// JSON in which no number is rounded.  On the way in and out, such a number
// passes through the built-in functions as a string with a random mark.

import { randomBytes } from 'node:crypto';

const MARK = randomBytes(12).toString('hex');
const MARKED = new RegExp(`"${MARK}([^"]*)"`, 'g');
const NUMBER = /^-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[+-]?\d+)?$/i;

// The first two are many times quicker than the third, which tells a number from the text of a string.
const LONG_RUN = new RegExp('[0-9.]'.repeat(16));
const LONG_EXPONENT = /\d[eE][+-]?\d\d\d/;
const MAY_ROUND = /(?:^|[:,[\s])-?(?:[\d.]{16}|[\d.]+e[+-]?\d{3})/i;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.e+-]*/gi;

/** A fraction with more digits than a JavaScript number has. */
export class Decimal {
  constructor(readonly text: string) {
    if (!NUMBER.test(text)) throw new TypeError(`"${text}" is not a number`);
  }

  toString(): string {
    return this.text;
  }
}

const isInteger = (text: string): boolean => !/[.e]/i.test(text);
const digitsOf = (text: string): string => /[1-9](?:\d*[1-9])?/.exec(text.replace(/e.*|\./gi, ''))?.[0] ?? '';

function fits(text: string): boolean {
  return isInteger(text) ? Number.isSafeInteger(Number(text)) : digitsOf(text) === digitsOf(String(Number(text)));
}

/** As JSON.parse, but a number that would be rounded becomes a bigint or a Decimal. */
export function parse(json: string): unknown {
  if (!((LONG_RUN.test(json) || LONG_EXPONENT.test(json)) && MAY_ROUND.test(json))) return JSON.parse(json);
  const marked = json.replace(STRING_OR_NUMBER, (token) => (token.startsWith('"') || fits(token) ? token : `"${MARK}${token}"`));
  return JSON.parse(marked, (_name, value: unknown) => {
    if (typeof value !== 'string' || !value.startsWith(MARK)) return value;
    const text = value.slice(MARK.length);
    return isInteger(text) ? BigInt(text) : new Decimal(text);
  });
}

/** As JSON.stringify, but it takes those, and refuses what that would turn into null or {}. */
export function stringify(value: unknown): string {
  const json = JSON.stringify(value, (_name, member: unknown) => {
    if (typeof member === 'number' && !Number.isFinite(member)) throw new TypeError(`JSON has no ${String(member)}`);
    if (member instanceof Promise || member instanceof Map || member instanceof Set) throw new TypeError(`JSON has no ${member.constructor.name}`);
    return typeof member === 'bigint' || member instanceof Decimal ? MARK + member.toString() : member;
  }) as string | undefined;
  if (json === undefined) throw new TypeError(`JSON has no ${typeof value}`);
  return json.replace(MARKED, '$1');
}

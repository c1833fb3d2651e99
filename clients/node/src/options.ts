/** @internal JavaScript would pass over a misspelt option, or a key in the place of the options. */
export function checkOptions(options: unknown, names: string): void {
  if (typeof options !== 'object' || options === null) throw new TypeError(`options must be an object, with any of: ${names}`);
  const known = names.split(', ');
  const stranger = Object.keys(options).find((name) => !known.includes(name));
  if (stranger !== undefined) throw new TypeError(`there is no option "${stranger}", only: ${names}`);
}

/** @internal Calling a generator would do none of its work. */
export function checkFunction(value: unknown, name: string): void {
  if (typeof value !== 'function' || value.constructor.name.endsWith('GeneratorFunction')) {
    throw new TypeError(`${name} must be a function, and no generator`);
  }
}

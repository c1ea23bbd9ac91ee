// JSON whose numbers can be shown as they were written. JavaScript would round a 64-bit id or an amount of money.

// For each object or array, the text of those of its numbers that JavaScript writes differently.
const written = new WeakMap();

export const keepsDigits = "rawJSON" in JSON;

export const parse = (text) =>
  JSON.parse(text, function (name, value, context) {
    if (typeof value === "number" && context && context.source !== String(value)) {
      written.set(this, (written.get(this) ?? new Map()).set(name, context.source));
    }
    return value;
  });

function restored(holder, name, value) {
  const source = written.get(holder)?.get(name);
  return source ? JSON.rawJSON(source) : value;
}

/** The JSON text of a member of something that `parse` gave. A bare number's digits are known only to its holder. */
export function textOf(holder, name, indent = 0) {
  function replacer(inner, value) {
    return restored(this, inner, value);
  }
  return JSON.stringify(restored(holder, name, holder[name] ?? null), replacer, indent);
}

/** Text that was typed as JSON, to be sent as it is: parsing it here would round long numbers. */
export function checkedJson(text, what) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`${what} is not JSON: ${error.message}`);
  }
  return text;
}

// Values in nested objects, by keys with dots.

export const isBlock = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

export function get(root, path) {
  return path.split(".").reduce((node, step) => (typeof node === "object" ? node?.[step] : undefined), root);
}

/** `undefined` removes the key, and any block that this leaves empty. */
export function set(root, path, value) {
  const [first, ...rest] = Array.isArray(path) ? path : path.split(".");
  if (rest.length) {
    if (typeof root[first] !== "object" || !root[first] || !Object.hasOwn(root, first)) {
      if (value === undefined) return;
      root[first] = {};
    }
    set(root[first], rest, value);
    if (!Object.keys(root[first]).length) delete root[first];
  } else if (value === undefined) delete root[first];
  else root[first] = value;
}

/** Return each value with the steps that lead to it. A list counts as one value. */
export function leaves(root, steps = []) {
  return Object.entries(root).flatMap(([name, value]) =>
    isBlock(value) ? leaves(value, [...steps, name]) : [[[...steps, name], value]],
  );
}

export const isWithin = (key, outer) => key === outer || key.startsWith(`${outer}.`);

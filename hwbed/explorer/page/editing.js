// Reads and writes a field's value in the state.

import { FIELDS } from "./fields.js";
import { get, set } from "./paths.js";
import { changed, latest, state } from "./state.js";

/** A field's default, unit, help or choices may be a function of the state. */
export const now = (part) => (typeof part === "function" ? part() : part);
export const read = (field) => (field.read ? field.read() : get(state.setup, field.key));
export const applies = (field) => field.when?.() ?? true;
export const isOwnKey = (field) => !field.key.includes("<") && field.key !== "price";

/** A field that holds a value is always shown, so that no setting acts unseen. */
export const isShown = (field) => applies(field) || (isOwnKey(field) && read(field) !== undefined);

/** Return what a field stands for while it is empty. */
export function defaultOf(field) {
  return now(field.default) ?? latest.overview?.in_effect[field.key] ?? undefined;
}

/** Make an edit, and empty the fields that it leaves without effect. */
export function edit(change) {
  const applied = FIELDS.filter((field) => isOwnKey(field) && applies(field));
  change();
  for (const field of applied) if (!applies(field)) set(state.setup, field.key, undefined);
  changed();
}

export function write(field, value) {
  edit(() => (field.write ? field.write(value) : set(state.setup, field.key, value)));
}

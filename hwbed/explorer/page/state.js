// All that the user has chosen. It lives in this tab and in its address, and nowhere on the server.

import { isBlock } from "./paths.js";

export const state = {};
/** What the server sent at the start: the shipped names, the limits and the opening state. */
export const opening = {};
/** The last good overview, whose values fill the fields that were left empty. */
export const latest = { overview: null };

const listeners = [];
let linking;

export function onChange(listener) {
  listeners.push(listener);
}

/** Tell the page that the state was edited. A `step` is one that the browser's Back button undoes. */
export function changed({ step = false } = {}) {
  clearTimeout(linking);
  if (step) history.pushState(null, "", link());
  else linking = setTimeout(() => history.replaceState(null, "", link()), 600); // After the redraw. Browsers limit the rate.
  for (const listener of listeners) listener();
}

/** Make an edit that replaces much, so that Back returns to just before it. */
export function leap(edit) {
  history.replaceState(null, "", link());
  edit();
  changed({ step: true });
}

export function loadSetup(setup) {
  leap(() => Object.assign(state, { setup: structuredClone(setup), tab: "overview" }));
}

export function link() {
  const bytes = new TextEncoder().encode(JSON.stringify(state));
  const text = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  return `${location.origin}/#${text.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`;
}

function isWhole({ setup, prices, pins, plan, sweep, ran }) {
  const isSetup = (each) => isBlock(each) && isBlock(each.gpu);
  return (
    isSetup(setup) &&
    [prices, plan, sweep, ran].every(isBlock) &&
    Array.isArray(plan.gpus) &&
    plan.gpus.every(isBlock) &&
    Array.isArray(sweep.values) &&
    Array.isArray(pins) &&
    pins.every((pin) => typeof pin?.name === "string" && isSetup(pin.setup))
  );
}

function linked() {
  try {
    const text = atob(location.hash.slice(1).replaceAll("-", "+").replaceAll("_", "/"));
    const found = JSON.parse(new TextDecoder().decode(Uint8Array.from(text, (each) => each.charCodeAt(0))));
    return isWhole(found) ? found : null;
  } catch {
    return null;
  }
}

/** Take the state from the address, or else the opening one. Return false if a link could not be read. */
export function restore() {
  const sweep = {
    key: "workload.concurrency",
    values: [8, 16, 32, 64, 128, 256, 512, 1024],
    rivals: "schedulers",
    metric: "output_throughput",
  };
  const start = { tab: "overview", pins: [], ran: {}, ...structuredClone(opening.state) };
  const found = location.hash ? linked() : null;
  for (const key of Object.keys(state)) delete state[key];
  Object.assign(state, found ?? { ...start, sweep: { ...sweep, ...start.sweep } });
  return Boolean(found) || !location.hash;
}

export const gpuName = (gpu) => String(gpu.name ?? gpu.base);

/** Return `{price_per_hour, example}`, with neither if the GPU has no price. */
export function priceOf(gpu) {
  return (Object.hasOwn(state.prices, gpuName(gpu)) && state.prices[gpuName(gpu)]) || {};
}

export function setPrice(gpu, price) {
  if (price === undefined) delete state.prices[gpuName(gpu)];
  else state.prices[gpuName(gpu)] = { price_per_hour: price };
}

export const currency = () => String(state.plan.currency ?? "");

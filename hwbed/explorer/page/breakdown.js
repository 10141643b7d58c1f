// What fills a GPU's memory, and where the steps' time goes, as stacked bars with their figures.

import { el } from "./dom.js";
import { number } from "./format.js";
import { COLOURS } from "./plots.js";

const [BLUE, RED, GREEN, PINK, AMBER, SKY, VIOLET, BROWN, SLATE, OLIVE] = COLOURS;
const PART_COLOURS = {
  "Dense matrices": BLUE,
  Experts: VIOLET,
  "Embeddings and towers": SKY,
  Drafter: BROWN,
  Activations: AMBER,
  Runtime: PINK,
  "KV cache": GREEN,
  Unused: "var(--line)",
  Attention: GREEN,
  "Recurrent layers": OLIVE,
  "Norms and activations": AMBER,
  Links: RED,
  "Kernel launches": SLATE,
  "Head and sampling": SKY,
  Host: PINK,
};
const colourOf = (part) => PART_COLOURS[part] ?? SLATE;

/** `bars` are `{title, short, parts}`. The table under them has a column for each. */
function stacked(bars, amount) {
  const bar = ({ title, parts }) => [
    el("p.bar-title", {}, title),
    el("div.bar", { "aria-hidden": "true" }, Object.entries(parts).filter(([, size]) => size > 0).map(([part, size]) =>
      el("span", { title: `${part}: ${amount(size)}`, style: { "flex-grow": 100 * size, background: colourOf(part) } }),
    )),
  ];
  const row = (part) =>
    el("tr", {}, el("th", { scope: "row" }, el("i.swatch", { style: { background: colourOf(part) } }), part), bars.map(({ parts }) => el("td", {}, amount(parts[part]))));
  const head = bars.length > 1 && el("tr", {}, el("td"), bars.map(({ short }) => el("th", { scope: "col" }, short)));
  return [bars.map(bar), el("table.legend", {}, head, Object.keys(bars[0].parts).map(row))];
}

export function memoryNodes({ memory, metrics }) {
  const bars = memory.map(({ server, ...parts }) => {
    const total = Object.values(parts).reduce((sum, size) => sum + size);
    return { title: `${server}: ${number(total)} GiB a GPU`, short: server, parts };
  });
  const fits = `It fits, with room in the KV cache for ${number(metrics.kv_cache_tokens)} tokens.`;
  return [el("h3", {}, "What fills the memory"), el("p.note", {}, fits), stacked(bars, (size) => `${number(size)} GiB`)];
}

export function stepNodes({ steps }) {
  const bars = steps.map(({ steps: kind, share, parts }) => ({ title: `Steps that ${kind === "decode only" ? "only decode" : "have a prefill"}: ${Math.round(share)}% of the time`, short: kind, parts }));
  return [el("h3", {}, "Where a step's time goes"), bars.length ? stacked(bars, (share) => `${share.toFixed(1)}%`) : el("p.note", {}, "No step was run.")];
}

// The GPUs that a plan may choose from, each with its price.

import { control } from "./controls.js";
import { button, el, fill } from "./dom.js";
import { shownName } from "./format.js";
import { knownGpus } from "./pickers.js";
import { changed, currency, gpuName, priceOf, setPrice, state } from "./state.js";

export const offers = () => state.plan.gpus.map((gpu) => ({ gpu, price_per_hour: "", ...priceOf(gpu) }));

function offerRow(gpu, index, onremoved) {
  const name = shownName(gpuName(gpu));
  const price = control({
    kind: "number",
    key: `gpus.${index}`,
    label: name,
    unit: () => `${currency()}/h`,
    help: () => priceOf(gpu).example && "An example",
    read: () => priceOf(gpu).price_per_hour,
    write: (value) => setPrice(gpu, value),
  });
  function remove() {
    state.plan.gpus.splice(index, 1);
    changed();
    onremoved();
  }
  return { ...price, node: el("div.offer", {}, price.node, button("×", remove, "quiet", { "aria-label": `Remove ${name}` })) };
}

export function offerList() {
  const [list, select] = [el("div"), el("select", { "aria-label": "A GPU to add" })];
  let [rows, others, drawn] = [[], [], null];

  function add() {
    if (!others.length) return;
    state.plan.gpus.push(structuredClone(others[select.selectedIndex]));
    changed();
    rows.at(-1).focus();
  }

  function sync() {
    const names = state.plan.gpus.map(gpuName);
    others = knownGpus().filter((gpu) => !names.includes(gpuName(gpu)));
    const shown = JSON.stringify([names, others.map(gpuName)]);
    if (shown !== drawn) {
      drawn = shown;
      rows = state.plan.gpus.map((gpu, index) => offerRow(gpu, index, () => select.focus()));
      fill(list, rows.map((row) => row.node));
      fill(select, others.map((gpu) => el("option", {}, shownName(gpuName(gpu)))));
    }
    for (const row of rows) row.sync();
  }

  return { node: el("div", {}, list, el("div.adding", {}, select, button("Add", add))), sync };
}

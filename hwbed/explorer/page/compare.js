// Pinned set-ups side by side, with the winner of each figure, or a tie.

import { Follower } from "./api.js";
import { button, el, fill, refill } from "./dom.js";
import { fieldOf, labelOf } from "./fields.js";
import { FIGURES, listed, money, number, percent, range, shownName, shownValue } from "./format.js";
import { FaultBanner, onRetry, warningList } from "./messages.js";
import { leaves } from "./paths.js";
import { COLOURS } from "./plots.js";
import { changed, currency, gpuName, latest, leap, loadSetup, opening, priceOf, state } from "./state.js";

const valuesOf = (setup) => new Map(leaves(setup).map(([steps, value]) => [steps.join("."), shownValue(value)]));

/** Return the keys in which the set-ups differ, each with its value in every one. */
function differences(setups) {
  const all = setups.map((setup) => valuesOf({ ...setup, gpu: setup.gpu.base ? setup.gpu : { base: setup.gpu.name } }));
  const keys = new Set(all.flatMap((values) => [...values.keys()]));
  return [...keys].map((key) => [key, all.map((values) => values.get(key))]).filter(([, values]) => new Set(values).size > 1);
}

function freeName(wanted) {
  const isTaken = (name) => state.pins.some((pin) => pin.name === name);
  let name = wanted;
  for (let copy = 2; isTaken(name); copy++) name = `${wanted} (${copy})`;
  return name;
}

/** A new pin is called after its GPU, or after the first thing that tells it from the last pin on that GPU. */
function nameFor(setup) {
  const sibling = state.pins.findLast((pin) => gpuName(pin.setup.gpu) === gpuName(setup.gpu));
  const [key, values] = (sibling && differences([sibling.setup, setup]).find(([, own]) => own[1])) ?? [];
  const isWord = key && /^[a-z]/i.test(values[1]) && !["on", "off"].includes(values[1]);
  return freeName(!key ? shownName(gpuName(setup.gpu)) : isWord ? values[1] : `${labelOf(key) ?? key} ${values[1]}`);
}

export function pinButton() {
  function pin() {
    if (node.getAttribute("aria-disabled") === "true") return;
    state.pins.push({ name: nameFor(state.setup), setup: structuredClone(state.setup) });
    changed();
  }
  const node = button("", pin, "primary");
  function sync() {
    const isPinned = state.pins.some((each) => JSON.stringify(each.setup) === JSON.stringify(state.setup));
    const isFull = state.pins.length >= opening.limits.pins;
    node.textContent = isPinned ? "Pinned" : isFull ? "All pins are in use" : "Pin to compare";
    node.setAttribute("aria-disabled", Boolean(isPinned || isFull || latest.isFaulty)); // It keeps the focus.
  }
  return { node, sync };
}

function pinCard(pin, index) {
  function rename() {
    if (name.value.trim() && name.value.trim() !== pin.name) pin.name = freeName(name.value.trim());
    changed();
  }
  const name = el("input", { type: "text", value: pin.name, maxlength: 60, "aria-label": `Name of pin ${index + 1}`, "data-focus": `name${index}`, onchange: rename });
  const act = (verb, action) => button(verb, action, "quiet", { "aria-label": `${verb} ${pin.name}`, "data-focus": `${verb}${index}` });
  const actions = el("div.links", {}, act("Open", () => loadSetup(pin.setup)), act("Remove", () => leap(() => state.pins.splice(index, 1))));
  return el("div.pin", { style: { "border-top-color": COLOURS[index] } }, name, actions);
}

function verdictText(verdict, pins) {
  if (!verdict) return "";
  const names = verdict.leaders.map((at) => pins[at].name);
  if (names.length === 1) return `${names[0]} wins`;
  return `${names.length === pins.length ? "A tie" : `${listed(names)} tie`}, within ${percent(verdict.band)}`;
}

function figureRow(name, { columns, verdicts }, pins) {
  const [figures, verdict] = [columns.map((column) => column.figures[name]), verdicts[name]];
  // An overloaded server's latency is off the scale, and would flatten the others' bars.
  const scaled = figures.filter((each, at) => each && !(name.endsWith("_ms") && columns[at].metrics.overloaded));
  const most = Math.max(...(scaled.length ? scaled : figures).map((each) => each?.high ?? 0));
  const share = (value) => `${Math.min((100 * value) / most, 100)}%`;
  function cell(figure, at) {
    if (!figure) return el("td", {}, "–");
    const wins = verdict?.leaders.length === 1 && verdict.leaders[0] === at;
    const bar = el(`span.${figure.value > most ? "beyond" : ""}`, { style: { width: share(figure.value), background: COLOURS[at] } });
    const whisker = figure.band && figure.high <= most && el("i", { style: { left: share(figure.low), width: share(figure.high - figure.low) } });
    return el(`td.${wins ? "wins" : ""}`, { "data-value": figure.value }, el("b", {}, (FIGURES[name].isMoney ? money : number)(figure.value)), " ", figure.band && el("small", {}, range(figure)), el("div.meter", {}, bar, whisker));
  }
  const { label, unit, isMoney } = FIGURES[name];
  const kind = verdict?.leaders.length === 1 ? "good" : "";
  const heading = el("th", { scope: "row" }, label, el("small", {}, ` ${isMoney ? currency() : unit}`), el(`p.verdict.${kind}`, {}, verdictText(verdict, pins)));
  return el("tr", { "data-figure": name }, heading, figures.map(cell));
}

function comparison(answer, pins) {
  const unlike = differences(pins.map((pin) => pin.setup));
  const plainRow = (label, cells) => el("tr.plain", {}, el("th", { scope: "row" }, label), cells.map((text) => el("td", {}, text)));
  const status = ({ metrics }) =>
    metrics.overloaded ? el("span.bad", {}, "Overloaded") : metrics.failed ? el("span.bad", {}, `${number(metrics.failed)} requests failed`) : metrics.meets_targets === false ? "Misses the targets" : metrics.meets_targets ? "Meets the targets" : metrics.closed_loop ? "Serves every client" : "Keeps up";
  const head = el("tr", {}, el("td"), pins.map((pin, at) => el("th", { scope: "col" }, el("i.swatch", { style: { background: COLOURS[at] } }), pin.name)));
  const rows = [
    unlike.map(([key, values]) => plainRow(labelOf(key) ?? (key === "gpu.base" ? "GPU" : key), values.map((value) => value ?? shownValue(fieldOf(key)?.default ?? "default")))),
    plainRow("Under its traffic", answer.columns.map(status)),
    Object.keys(FIGURES).filter((name) => name in answer.verdicts).map((name) => figureRow(name, answer, pins)),
  ];
  const warnings = [
    unlike.some(([key]) => key.startsWith("workload.")) && "These set-ups serve different traffic, so a lead may come from the traffic.",
    pins.some((pin) => pin.isExample) && "Some prices are examples. Open a pin, and give its GPU's price.",
  ];
  return [
    el("div.card.scroll", { tabindex: 0 }, el("table.comparison", { style: { "--pins": pins.length } }, el("thead", {}, head), el("tbody", {}, rows))),
    warningList(warnings.filter(Boolean)),
    el("p.note", {}, "Small numbers and whiskers are the likely range. Set-ups that share a GPU, an engine, a model and a precision share much of their error, so a smaller gap decides between them. One that is overloaded, or fails requests, never beats one that serves them all."),
  ];
}

export function compareView() {
  const [cards, results, fault, pin] = [el("div.pins"), el("div.results.busyable", { id: "compare-results" }), new FaultBanner(), pinButton()];
  const hint = el("p.note");

  function onreply({ answer, error }, { pins }) {
    results.classList.toggle("stale", Boolean(error));
    if (error) return fault.show({ ...error, key: "" }, { hasResults: results.hasChildNodes(), about: pins[error.key.split(".")[1]]?.name });
    fault.clear();
    return fill(results, pins.length > 0 && comparison(answer, pins));
  }

  const follower = new Follower("pins", { onreply, onbusy: (busy) => results.setAttribute("aria-busy", busy) });
  onRetry(() => follower.forget());
  let drawn = null;

  function update(isOpen) {
    if (!isOpen) return;
    pin.sync();
    hint.textContent = state.pins.length < 2
      ? `Pin this set-up, change it in the form, and pin it again. Up to ${opening.limits.pins} can stand side by side.`
      : "One wins a figure only where it leads by more than the simulator's error.";
    const shown = JSON.stringify(state.pins);
    if (shown !== drawn) {
      drawn = shown;
      queueMicrotask(() => refill(cards, state.pins.map(pinCard)));
    }
    const priced = (each) => ({ ...each, price: priceOf(each.setup.gpu).price_per_hour, isExample: priceOf(each.setup.gpu).example });
    follower.want({ pins: state.pins.map(priced), currency: currency() });
  }

  const heading = el("div.heading", {}, el("div", {}, el("h2", {}, "Compare set-ups"), hint), pin.node);
  return { node: el("div", {}, heading, cards, fault.node, results), update };
}

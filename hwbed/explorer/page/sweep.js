// One number swept, for one set-up or several rivals, and where the winner changes.

import { control } from "./controls.js";
import { el, fill, table } from "./dom.js";
import { defaultOf, isShown, now, read } from "./editing.js";
import { fieldOf, FIELDS, labelOf } from "./fields.js";
import { otherSettings } from "./form.js";
import { FIGURES, listed, number, range, rounded } from "./format.js";
import { LongJob } from "./long_job.js";
import { warningList } from "./messages.js";
import { get, isWithin } from "./paths.js";
import { asText, axis, bandTrace, COLOURS, draw, faded, logAxis, SYMBOLS, tone } from "./plots.js";
import { state } from "./state.js";

const LOADS = ["workload.rate", "workload.concurrency"];
const METRICS = Object.keys(FIGURES).filter((name) => !FIGURES[name].isMoney && !name.startsWith("saturated"));
const FACTORS = [0.25, 0.4, 0.6, 0.8, 1, 1.3, 1.7, 2.2, 3];
/** With smaller markers on top, these keep a line in sight where another lies on it. */
const DASHES = ["solid", "dash", "dot", "dashdot"];
const PAUSE_MS = 150;

/** Return the form's numbers, and then those of the set-up that have no field. */
function sweepable() {
  const own = FIELDS.filter((field) => field.kind === "number" && field.isSwept !== false && (isShown(field) || LOADS.includes(field.key)));
  const others = otherSettings().filter(([[first], value]) => typeof value === "number" && !["targets", "repeats"].includes(first));
  return [...own, ...others.map(([steps, value]) => ({ key: steps.join("."), label: steps.join("."), sweep: [value, 2 * value, 4 * value] }))];
}

function usualValues(field) {
  if (field.sweep) return field.sweep;
  const middle = [read(field), defaultOf(field), 10].find((each) => typeof each === "number" && each > 0);
  const [least, most] = [field.steps[0], field.steps.at(-1)];
  const isWhole = field.steps.every(Number.isInteger);
  const values = FACTORS.map((factor) => (factor === 1 ? middle : rounded(factor * middle))).map((each) => (isWhole ? Math.round(each) : each));
  return [...new Set(values.filter((each) => least <= each && each <= most))];
}

/** Where the traffic sets the throughput, only a latency can tell rivals apart. */
function chooseKey(key) {
  const isClosed = key === "workload.concurrency" || (key !== "workload.rate" && get(state.setup, "workload.concurrency"));
  Object.assign(state.sweep, { key, values: usualValues(sweepable().find((field) => field.key === key)), metric: isClosed ? "output_throughput" : "mean_e2el_ms" });
  if (isWithin(key, "scheduler") && state.sweep.rivals === "schedulers") state.sweep.rivals = "alone";
}

function controls() {
  const own = (name) => ({ read: () => state.sweep[name], write: (value) => (state.sweep[name] = value) });
  const labelled = (field) => (field.key.startsWith("gpu.") ? `GPU: ${field.label}` : field.label);
  const rivals = () => [["schedulers", "MB, EB and EB+"], ["pins", `The pinned set-ups (${state.pins.length})`], ["alone", "This set-up alone"]];
  return [
    { kind: "choice", key: "axis.key", label: "Vary", choices: () => sweepable().map((field) => [field.key, labelled(field)]), ...own("key"), write: chooseKey },
    { kind: "list", key: "axis.values", label: "Over the values", required: true, help: () => now(fieldOf(state.sweep.key)?.unit), ...own("values") },
    { kind: "choice", key: "rivals", label: "For", choices: rivals, ...own("rivals") },
    { kind: "choice", key: "metric", label: "Judged by", choices: METRICS.map((name) => [name, FIGURES[name].label]), ...own("metric") },
  ].map((field) => control(field));
}

/** A fault in a swept value belongs to the list of values, and one in a rival is told with its name. */
function placeFault(error) {
  const [first, rival] = error.key.split(".");
  const isOfValues = ["sweep", "axis"].includes(first) || isWithin(error.key, state.sweep.key);
  if (first === "options") return { ...error, key: "rivals", message: `In ${rival}: ${error.message}` };
  return isOfValues && error.key !== "axis.key" ? { ...error, key: "axis.values" } : error;
}

function drawLines(node, { lines, stretches = [] }, { key, metric }) {
  const [{ label, unit }, field] = [FIGURES[metric], fieldOf(key)];
  const colourOf = (name) => COLOURS[lines.findIndex((line) => line.name === name)];
  const drawn = lines.map(({ name, points }) => ({ name, points: points.filter((point) => point.figure?.value) }));
  const xs = lines[0].points.map((point) => point.at);
  const ys = drawn.flatMap(({ points }) => points.flatMap(({ figure }) => (lines.length > 1 ? [figure.value] : [figure.low, figure.high])));
  const traces = drawn.flatMap(({ name, points }, index) => {
    const [at, figures] = [points.map((point) => point.at), points.map((point) => point.figure)];
    const text = ({ at: x, figure, overloaded }) => `${asText(name)} at ${number(x)}${overloaded ? ", overloaded" : ""}<br><b>${number(figure.value)} ${unit}</b> (${range(figure)})`;
    const marker = { size: lines.length > 1 ? 12 - 2 * index : 8, symbol: points.map((point) => SYMBOLS[index] + (point.overloaded ? "-open" : "")) };
    const line = { name: asText(name), x: at, y: figures.map((each) => each.value), hovertext: points.map(text), hoverinfo: "text", mode: "lines+markers", line: { color: COLOURS[index], width: 2.2, dash: DASHES[index] }, marker };
    return lines.length > 1 ? [line] : [bandTrace(at, figures, COLOURS[0]), line];
  });
  const isLog = xs[0] > 0 && xs.at(-1) >= 10 * xs[0];
  const toneOf = ({ leaders }) => (leaders.length > 1 ? tone("muted") : colourOf(leaders[0]));
  const shapes = stretches.map((each) => ({ type: "rect", x0: each.start, x1: each.end, yref: "paper", y0: 0, y1: 1, layer: "below", line: { width: 0 }, fillcolor: faded(toneOf(each), each.leaders.length === lines.length ? 0.03 : 0.12) }));
  const border = ({ start }) => ({ type: "line", x0: start, x1: start, yref: "paper", y0: 0, y1: 1, line: { color: tone("muted"), width: 1, dash: "dot" } });
  shapes.push(...stretches.slice(1).map(border));
  const annotations = stretches.filter((each) => each.share * node.clientWidth > 70 * Math.min(each.leaders.length, 2.6)).map((each) => ({
    x: isLog ? Math.log10(each.start * each.end) / 2 : (each.start + each.end) / 2,
    yref: "paper", y: 1, yanchor: "top", showarrow: false, font: { color: toneOf(each) },
    text: each.leaders.length === lines.length ? "a tie" : each.leaders.length > 1 ? `${asText(listed(each.leaders))} share the lead` : `<b>${asText(each.leaders[0])} wins</b>`,
  }));
  const [across, up] = [`${field?.label ?? key}${field?.unit ? ` (${now(field.unit)})` : ""}`, `${label} (${unit})`];
  const isSteep = Math.max(...ys) > 20 * Math.min(...ys) && unit === "ms";
  const layout = {
    xaxis: isLog ? logAxis(across, xs, xs.length <= 12 ? { tickvals: xs } : {}) : axis(across),
    yaxis: isSteep ? logAxis(up, [...ys, 1.6 * Math.max(...ys)]) : axis(up, { range: [0, 1.15 * Math.max(...ys)] }),
    showlegend: lines.length > 1,
    margin: { l: 64, r: 16, t: 30, b: 48 },
    shapes,
    annotations,
  };
  return draw(node, traces, layout, `${label} against ${across}. The table below has the figures.`);
}

function valueTable({ lines }, { key, metric }) {
  const cell = ({ figure, overloaded }) => el("span", { "data-value": figure?.value }, number(figure?.value), overloaded && el("small.bad", {}, " overloaded"));
  const rows = lines[0].points.map(({ at }, row) => [number(at), ...lines.map((line) => cell(line.points[row]))]);
  return table([labelOf(key) ?? key, ...lines.map((line) => `${line.name || FIGURES[metric].label} (${FIGURES[metric].unit})`)], rows);
}

export function sweepView() {
  const fields = controls();
  const form = el("div.card.grid", {}, fields.map((each) => each.node));
  const [headline, verdict, note, plot, more] = [el("h3.answer"), el("p.stretches"), el("p.note"), el("div.plot.tall"), el("div")];

  function render(answer, request) {
    const isOverloaded = answer.lines.some((line) => line.points.some((point) => point.overloaded));
    const names = answer.lines.map((line) => line.name);
    fill(verdict, answer.verdict && `${answer.verdict}.`);
    fill(headline, answer.headline ?? (names.length > 1 ? `Too few values have a result for ${listed(names)}` : `${FIGURES[request.metric].label}, for this set-up`));
    fill(note, names.length > 1 ? "One wins where it leads by more than the simulator's error." : "The shaded band is the simulator's error.", isOverloaded && " A hollow point is overloaded.");
    fill(more, warningList(answer.warnings), el("details.card", {}, el("summary", {}, "The figures"), valueTable(answer, request)));
    return drawLines(plot, answer, request);
  }

  const request = () => ({ ...state.sweep, ...(state.sweep.rivals === "pins" ? { pins: state.pins } : { setup: state.setup }) });
  const content = [el("section.card", {}, headline, verdict, note, plot), more];
  const job = new LongJob("sweep", { doing: "Sweeping", request, render, scope: form, content, placeFault });
  let timer;

  function update(isOpen, wasOpen) {
    clearTimeout(timer);
    if (!isOpen) return job.fault.clear();
    for (const each of fields) each.sync();
    job.sync();
    if (job.isAskedAlready && (wasOpen || !job.results.classList.contains("stale") || job.runner.isRunning)) return undefined;
    job.results.setAttribute("aria-busy", true);
    job.outdated.hidden = true;
    timer = setTimeout(() => job.start(), PAUSE_MS);
    return undefined;
  }

  const heading = el("div.heading", {}, el("div", {}, el("h2", {}, "Sweep a number"), el("p.note", {}, "Everything else stays as it is in the form, or in each pin.")));
  return { node: el("div", {}, heading, form, job.node), update };
}

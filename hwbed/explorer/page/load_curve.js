// Latency against load, with the point of overload and the present load.

import { Follower } from "./api.js";
import { el, fill } from "./dom.js";
import { FIGURES, number, range } from "./format.js";
import { worded } from "./messages.js";
import { get, set } from "./paths.js";
import { axis, bandTrace, draw, faded, logAxis, tone } from "./plots.js";
import { latest, state } from "./state.js";

const LOADS = {
  "workload.rate": { title: "Arrival rate (requests/s)", unit: "requests/s", standIn: 1000 },
  "workload.concurrency": { title: "Clients", unit: "clients", standIn: 256 },
  "workload.speedup": { title: "Replay speed (× the trace's own)", unit: "× the trace's speed" },
};
const SHOWN = ["p99_ttft_ms", "p99_tpot_ms"];

/** The curve does not depend on the present load or the targets, so their fields do not ask for it again. */
function request() {
  const setup = structuredClone(state.setup);
  delete setup.targets;
  for (const [key, { standIn }] of Object.entries(LOADS)) if (get(setup, key) !== undefined) set(setup, key, standIn);
  return { setup };
}

/** `beyond` is a present load that is too far past the curve to be drawn on it. */
function marks(limit, target, right, beyond) {
  const [shapes, annotations] = [[], []];
  const words = (text, colour, place) => annotations.push({ text, showarrow: false, font: { color: colour, size: 11 }, ...place });
  if (limit) {
    const [bad, tall] = [tone("bad"), { yref: "paper", y0: 0, y1: 1, layer: "below" }];
    shapes.push({ type: "rect", x0: limit, x1: right, fillcolor: faded(bad, 0.09), line: { width: 0 }, ...tall });
    shapes.push({ type: "line", x0: limit, x1: limit, line: { color: bad, width: 1.5 }, ...tall });
    words("overload", bad, { x: limit, xanchor: "right", yref: "paper", y: 1, yanchor: "top" });
  }
  if (beyond) words(`now ${number(beyond)} →`, tone("ink"), { xref: "paper", x: 1, xanchor: "right", yref: "paper", y: 0.2, bgcolor: tone("card"), borderpad: 3 });
  if (target) {
    shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: target, y1: target, line: { color: tone("muted"), width: 1, dash: "dash" } });
    words("target", tone("muted"), { xref: "paper", x: 0, xanchor: "left", y: Math.log10(target), yanchor: "bottom" });
  }
  return { shapes, annotations };
}

function drawOne(node, name, { key, points, limit }, present) {
  const known = points.filter((point) => point.figures[name]);
  node.parentNode.hidden = !known.length;
  if (!known.length) return undefined;
  const [xs, figures] = [known.map((point) => point.load), known.map((point) => point.figures[name])];
  const [colour, load, target] = [tone("accent"), LOADS[key], present?.targets[name]];
  const text = (at, figure) => `${number(at)} ${load.unit}<br><b>${number(figure.value)} ms</b> (${range(figure)})`;
  const traces = [
    bandTrace(xs, figures, colour),
    { x: xs, y: figures.map((each) => each.value), hovertext: xs.map((at, index) => text(at, figures[index])), hoverinfo: "text", mode: "lines+markers", line: { color: colour, width: 2 }, marker: { size: 4 } },
  ];
  const beyond = limit && present?.loads[key] > 1.5 * limit ? present.loads[key] : undefined;
  const [at, own] = beyond ? [] : [present?.loads[key], present?.figures[name]];
  if (at && own) {
    const marker = { size: 12, color: tone("highlight"), line: { color: tone("ink"), width: 1.5 } };
    traces.push({ x: [at], y: [own.value], hovertext: [text(at, own)], hoverinfo: "text", mode: "markers+text", text: ["now"], textposition: at >= 0.9 * xs.at(-1) ? "bottom left" : "bottom right", textfont: { color: tone("ink") }, marker, cliponaxis: false });
  }
  const across = [...xs, at ?? xs[0]];
  const right = 1.03 * Math.max(...across);
  const layout = {
    xaxis: limit ? axis(load.title, { range: [0, right] }) : logAxis(load.title, across),
    yaxis: logAxis("ms", [...figures.flatMap((each) => [each.low, each.high]), own?.value, target]),
    ...marks(limit, target, right, beyond),
  };
  return draw(node, traces, layout, `${FIGURES[name].label} against load: from ${number(figures[0].value)} to ${number(figures.at(-1).value)} ms`);
}

function caption({ key, limit, why_not: whyNot }) {
  if (whyNot) return whyNot;
  if (!limit) return "Clients that wait cannot overload a server. They queue, and the first token comes later.";
  const factor = 1 + (latest.overview?.metrics.throughput_band ?? 0);
  const likely = range({ low: limit / factor, high: limit * factor });
  return `Overload begins at ${number(limit)} ${LOADS[key].unit} (likely ${likely}). The blue band is the simulator's error.`;
}

export function loadCurve() {
  const [note, plots] = [el("p.note"), SHOWN.map(() => el("div.plot"))];
  const pair = el("div.pair", {}, SHOWN.map((name, at) => el("figure", {}, el("figcaption", {}, FIGURES[name].label), plots[at])));
  const node = el("section.card.busyable", { id: "load-curve" }, el("h3", {}, "Latency against load"), note, pair);
  let [curve, fault] = [null, null];

  function redraw() {
    fill(note, fault && !latest.isFaulty ? ["This is stale. ", worded(fault.message)] : curve && caption(curve));
    if (!curve || !node.offsetParent) return undefined;
    pair.hidden = !curve.points;
    return curve.points && Promise.all(SHOWN.map((name, at) => drawOne(plots[at], name, curve, latest.overview)));
  }

  function onreply({ answer, error }) {
    [curve, fault] = [answer ?? curve, error];
    node.classList.toggle("stale", Boolean(error));
    return redraw();
  }

  const follower = new Follower("load-curve", { onreply, onbusy: (busy) => node.setAttribute("aria-busy", busy) });
  return { node, redraw, follower, update: () => follower.want(request()) };
}

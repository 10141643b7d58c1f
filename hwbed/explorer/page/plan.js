// The cheapest deployment that meets the targets: its card, its rivals, and the frontier.

import { control } from "./controls.js";
import { button, card, el, fill, table } from "./dom.js";
import { TARGETS } from "./fields.js";
import { number } from "./format.js";
import { LongJob } from "./long_job.js";
import { notify, warningList, worded } from "./messages.js";
import { offerList, offers } from "./offers.js";
import { get, set } from "./paths.js";
import { asText, axis, COLOURS, draw, SYMBOLS } from "./plots.js";
import { changed, loadSetup, state } from "./state.js";

const own = (kind, key, label, more) => ({ kind, key, label, read: () => get(state.plan, key), write: (value) => set(state.plan, key, value), ...more });

const AIMS = [
  ...TARGETS,
  own("number", "confidence", "Confidence", { default: 0.9, help: "The least chance that the real deployment meets the targets" }),
  own("text", "currency", "Currency", { default: "USD" }),
];
const SEARCH = [
  own("number", "search.max_gpus", "Most GPUs in all", { default: 32 }),
  own("list", "search.tensor_parallel_size", "GPUs per replica", { default: "the study's" }),
  own("list", "search.quantization", "Weight formats", { default: "the study's" }),
  own("list", "search.scheduler", "Schedulers", { default: "the study's" }),
  own("list", "search.max_num_batched_tokens", "Token budgets", { default: "the study's" }),
  own("list", "search.max_num_seqs", "Batch limits", { default: "the study's" }),
];

function load({ setup, deployment }) {
  loadSetup(setup);
  notify(`Loaded from the plan: ${deployment}. The browser's Back button returns to the plan.`);
  document.getElementById("views").focus();
}

const loadButton = (row) => button("Load", () => load(row), "quiet", { "aria-label": `Load ${row.deployment}` });

async function drawFrontier(node, frontier) {
  const groups = [...Map.groupBy(frontier.toSorted((a, b) => a.tokens_per_s_per_user - b.tokens_per_s_per_user), (row) => row.gpu)];
  const text = (row) => `<b>${asText(row.deployment)}</b><br>${number(row.concurrency)} clients: ${number(row.tokens_per_s_per_gpu)} tokens/s a GPU, ${number(row.tokens_per_s_per_user)} a user<br>Click to load it`;
  const traces = groups.map(([gpu, rows], index) => ({
    name: asText(gpu),
    x: rows.map((row) => row.tokens_per_s_per_user),
    y: rows.map((row) => row.tokens_per_s_per_gpu),
    hovertext: rows.map(text),
    hoverinfo: "text",
    mode: "lines+markers",
    line: { color: COLOURS[index % COLOURS.length], width: 1.6 },
    marker: { size: 9, symbol: SYMBOLS[index % SYMBOLS.length] },
  }));
  const layout = { xaxis: axis("Tokens/s for each user", { rangemode: "tozero" }), yaxis: axis("Tokens/s for each GPU", { rangemode: "tozero" }), showlegend: true, margin: { l: 64, r: 16, t: 30, b: 48 } };
  await draw(node, traces, layout, "The frontier of throughput against each user's speed. The table below has its points.");
  node.removeAllListeners("plotly_click");
  node.on("plotly_click", ({ points: [point] }) => load(groups[point.curveNumber][1][point.pointNumber]));
}

function pointTable(frontier) {
  const row = (each) => [loadButton(each), each.deployment, ...[each.concurrency, each.tokens_per_s_per_gpu, each.tokens_per_s_per_user].map(number)];
  return el("details", {}, el("summary", {}, "The points, as a table"), table(["", "Deployment", "Clients", "Tokens/s a GPU", "Tokens/s a user"], frontier.map(row)));
}

export function planView() {
  const [aims, search, gpus] = [AIMS.map((field) => control(field)), SEARCH.map((field) => control(field)), offerList()];
  const nodes = (controls) => controls.map((each) => each.node);
  const form = el(
    "div.pair",
    {},
    card("Targets", "", nodes(aims), el("details", {}, el("summary", {}, "What to search"), nodes(search))),
    card("GPUs on offer, and the price of one", "", gpus.node),
  );
  const [summary, finalists, plot, points] = [el("div"), el("div"), el("div.plot.tall.clickable"), el("div")];
  const frontier = card("The frontier", "Each GPU's best trade between throughput and each user's speed. Click a point to load that deployment.", plot, points);

  function render(answer) {
    const facts = el("dl.facts", {}, answer.card.map(([label, text]) => el("div", {}, el("dt", {}, label), el("dd", {}, text))));
    const best = answer.recommended && el("div.actions", {}, button("Load this deployment", () => load(answer.recommended), "primary"));
    fill(summary, el("section.card.winner", {}, el("h3.answer", {}, answer.headline), facts, el("p.note", {}, worded(answer.conclusion)), best), warningList(answer.warnings));
    const rows = answer.table.rows.map((cells, at) => [answer.finalists[at] && loadButton(answer.finalists[at]), ...cells]);
    fill(finalists, rows.length > 0 && card("The finalists", "", table(["", ...answer.table.columns], rows)));
    fill(points, pointTable(answer.frontier));
    frontier.hidden = !answer.frontier.length;
    summary.scrollIntoView({ block: "nearest" });
    return drawFrontier(plot, answer.frontier);
  }

  function request() {
    const { seed, model, stack, engine, workload, targets } = state.setup;
    return { setup: { seed, model, stack, engine, workload, targets }, plan: { ...state.plan, gpus: offers() } };
  }

  const job = new LongJob("plan", { doing: "Planning", request, render, scope: form, content: [summary, finalists, frontier] });

  function run() {
    state.ran.plan = true;
    job.start();
    changed();
  }

  function update(isOpen) {
    if (!isOpen) return job.fault.clear();
    for (const each of [...aims, ...search, gpus]) each.sync();
    if (state.ran.plan && !job.hasStarted) job.start();
    return job.sync();
  }

  const about = "For the form's model, engine and traffic. The plan chooses the GPU, how many, and how to set them up.";
  const heading = el("div.heading", {}, el("div", {}, el("h2", {}, "Find the cheapest deployment"), el("p.note", {}, about)));
  return { node: el("div", {}, heading, form, el("div.actions", {}, button("Run the plan", run, "primary")), job.node), update };
}

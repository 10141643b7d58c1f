// The cheapest deployment that meets the targets: its card, its rivals, and the frontier.

import { control } from "./controls.js";
import { button, card, download, el, fill, table } from "./dom.js";
import { TARGETS } from "./fields.js";
import { count, number } from "./format.js";
import { LongJob } from "./long_job.js";
import { notify, warningList, worded } from "./messages.js";
import { offerList, offers } from "./offers.js";
import { get, set } from "./paths.js";
import { asText, axis, COLOURS, draw, SYMBOLS } from "./plots.js";
import { changed, loadSetup, opening, state } from "./state.js";

const own = (kind, key, label, more) => ({ kind, key, label, read: () => get(state.plan, key), write: (value) => set(state.plan, key, value), ...more });

const AIMS = [
  ...TARGETS,
  own("number", "confidence", "Confidence", { default: 0.9, help: "The least chance of meeting the targets" }),
  own("text", "currency", "Currency", { default: "none" }),
];
const searched = (kind, name, label, more) => own(kind, `search.${name}`, label, { default: () => opening.search[name], ...more });
const SEARCH = [
  searched("number", "max_gpus", "Most GPUs in all"),
  searched("list", "stack", "Engines", { default: "the form's", help: "Such as vllm, sglang, trtllm" }),
  searched("list", "quantization", "Weight formats", { default: "the form's", help: "Such as none, fp8" }),
  searched("list", "kv_cache_dtype", "KV cache formats", { default: "the form's", help: "Such as auto, fp8" }),
  searched("list", "tensor_parallel_size", "Tensor-parallel GPUs"),
  searched("list", "pipeline_parallel_size", "Pipeline stages"),
  searched("list", "scheduler", "Schedulers", { default: "default, pd" }),
  searched("list", "max_num_batched_tokens", "Token budgets"),
  searched("list", "max_num_seqs", "Batch limits"),
];

function question({ stack, engine, workload }) {
  const held = Object.entries(engine ?? {}).filter(([name]) => !opening.searched.includes(name));
  return { stack, engine: Object.fromEntries(held), workload };
}

/** Loading a deployment changes the form, and not the plan's question. A later edit of a part does. */
function presentQuestion() {
  const [parts, { asked, loaded }] = [question(state.setup), state.ran];
  const isAsLoaded = (name) => asked && loaded && JSON.stringify(parts[name]) === JSON.stringify(loaded[name]);
  return Object.fromEntries(Object.keys(parts).map((name) => [name, (isAsLoaded(name) ? asked : parts)[name]]));
}

function load({ setup, deployment, concurrency }) {
  Object.assign(state.ran, structuredClone({ asked: presentQuestion(), loaded: question(setup) }));
  loadSetup(setup);
  notify(`From the plan: ${deployment}${setup.workload.concurrency ? `, with ${count(concurrency, "client")}` : ""}.`);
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
    cliponaxis: false,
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

function answerCard(answer) {
  const facts = el("dl.facts", {}, answer.card.map(([label, text]) => el("div", {}, el("dt", {}, label), el("dd", {}, text))));
  const save = ([path, text]) => button(["↓ ", el("code", {}, path)], () => download(path, text), "", { "aria-label": `Download ${path}` });
  const scripts = Object.entries(answer.scripts).filter(([path]) => !path.includes("/") || answer.scripts["settle.sh"]?.includes(path));
  const best = answer.has_winner && button("Load this deployment", () => load(answer.finalists[0]), "primary");
  return el("section.card.winner", {}, el("h3.answer", {}, answer.headline), facts, el("p.note", {}, worded(answer.conclusion)), el("div.actions", {}, best, scripts.map(save)));
}

function tableCards({ tables, finalists, changes, assumptions }, planWith) {
  const { finalists: ranked, what_a_change_would_save: savings, replicas_by_hour: hours } = tables;
  const rankedRow = (cells, at) => [loadButton(finalists[at]), ...cells.slice(1)];
  const tryButton = (title, at) => button("Plan with it", () => planWith(changes[at]), "quiet", { "aria-label": `Plan with ${title}` });
  const savingRow = (cells, at) => [...cells.slice(0, -1), tryButton(cells[0], at)];
  return [
    card("The finalists", "", table(["", ...ranked.columns.slice(1)], ranked.rows.map(rankedRow))),
    savings && card("What a change would save", "These are yours to choose. Fewer bits change the model's answers.", table([...savings.columns.slice(0, -1), ""], savings.rows.map(savingRow))),
    hours && card("Replicas by the hour", "", table(hours.columns, hours.rows)),
    el("details.card", {}, el("summary", {}, "What this plan rests on"), el("ul", {}, assumptions.map((text) => el("li", {}, worded(text))))),
  ];
}

export function planView() {
  const [aims, search, gpus] = [AIMS.map((field) => control(field)), SEARCH.map((field) => control(field)), offerList()];
  const nodes = (controls) => controls.map((each) => each.node);
  const [searching, start] = [el("details", {}, el("summary", {}, "What to search"), nodes(search)), button("Run the plan", run, "primary")];
  const form = el(
    "div.pair",
    {},
    card("Targets", "", nodes(aims), searching),
    card("GPUs on offer, and the price of one", "", gpus.node),
  );
  const [summary, tables, plot, points] = [el("div.landing"), el("div"), el("div.plot.tall.clickable"), el("div")];
  const frontier = card("The frontier", "Each GPU's best trade between throughput and each user's speed. Click a point to load that deployment.", plot, points);

  function render(answer) {
    fill(summary, answerCard(answer), warningList(answer.warnings));
    fill(tables, tableCards(answer, planWith));
    fill(points, pointTable(answer.frontier));
    frontier.hidden = !answer.frontier.length;
    summary.scrollIntoView({ block: "start" });
    return drawFrontier(plot, answer.frontier);
  }

  function request() {
    const { seed, model, targets } = state.setup;
    return { setup: { seed, model, ...presentQuestion(), targets }, plan: { ...state.plan, gpus: offers() } };
  }

  const job = new LongJob("plan", { doing: "Planning", request, render, scope: form, content: [summary, frontier, tables] });

  function run() {
    state.ran.plan = true;
    job.start();
    changed();
  }

  function planWith(change) {
    state.plan.search = { ...state.plan.search, ...change };
    searching.open = true;
    run();
    start.focus();
  }

  function update(isOpen) {
    if (!isOpen) return job.fault.clear();
    for (const each of [...aims, ...search, gpus]) each.sync();
    if (state.ran.plan && !job.hasStarted) job.start();
    return job.sync();
  }

  const about = "For the form's model, engine and traffic. The plan chooses the GPU, how many, and how to set them up.";
  const heading = el("div.heading", {}, el("div", {}, el("h2", {}, "Find the cheapest deployment"), el("p.note", {}, about)));
  return { node: el("div", {}, heading, form, el("div.actions", {}, start), job.node), update };
}

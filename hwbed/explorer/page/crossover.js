// The map of exclusive batching (EB) against mixed batching (MB).

import { button, el, fill } from "./dom.js";
import { number, percent } from "./format.js";
import { LongJob } from "./long_job.js";
import { warningList, worded } from "./messages.js";
import { axis, draw, tone } from "./plots.js";
import { changed, state } from "./state.js";

const [MB, EB] = ["#0072b2", "#d55e00"];
const signed = (gain) => `${gain >= 0.005 ? "+" : gain <= -0.005 ? "−" : ""}${Math.abs(Math.round(100 * gain))}`;

function drawMap(node, { gpu, clients, decode_shares: shares, gains, ties }, widest) {
  const verdict = (gain, row, column) => (ties[row][column] ? "a tie" : gain > 0 ? "EB wins" : "MB wins");
  const each = (make) => gains.map((line, row) => line.map((gain, column) => (gain === null ? "" : make(gain, row, column))));
  const size = node.clientWidth < 480 ? 10 : 12;
  const trace = {
    type: "heatmap",
    x: clients.map(number),
    y: shares.map(percent),
    z: gains,
    zmin: -widest,
    zmax: widest,
    colorscale: [[0, MB], [0.5, tone("paper")], [1, EB]],
    showscale: false,
    xgap: 2,
    ygap: 2,
    text: each((gain, row, column) => (ties[row][column] ? `(${signed(gain)})` : `<b>${signed(gain)}</b>`)),
    texttemplate: "%{text}",
    textfont: { size },
    hovertext: each((gain, row, column) => `${number(clients[column])} clients, ${percent(shares[row])} output<br><b>${verdict(gain, row, column)}</b>: ${signed(gain)}% throughput under EB`),
    hoverinfo: "text",
  };
  const plain = { type: "category", showgrid: false, showline: false, ticks: "" };
  const layout = { xaxis: axis("Clients", { ...plain, tickangle: 0, tickfont: { size } }), yaxis: axis("Output's share of all tokens", plain) };
  const wins = each(verdict).flat().filter((text) => text === "EB wins").length;
  return draw(node, [trace], layout, `On ${gpu}, EB wins in ${wins} of ${gains.flat().length} cells`);
}

export function crossoverView() {
  const [conclusion, maps, warnings] = [el("div.conclusion"), el("div"), el("div")];

  function render(answer) {
    const widest = Math.max(0.3, ...answer.maps.flatMap((map) => map.gains.flat().map(Math.abs)));
    const key = (colour, text) => el("span.key", {}, el("i.swatch", { style: { background: colour } }), text);
    const note = () => el("p.note", {}, key(EB, "EB is faster"), key(MB, "MB is faster"), `A number in brackets is a tie. In this traffic, output is ${percent(answer.own_share)} of the tokens.`);
    const plots = answer.maps.map(() => el("div.plot.tall"));
    for (const old of maps.querySelectorAll(".plot")) Plotly.purge(old);
    fill(conclusion, el("h3.answer", {}, answer.headline), el("p.note", {}, worded(answer.conclusion)));
    fill(maps, answer.maps.map((map, at) => el("section.card", {}, el("h3", {}, `EB's gain in throughput on ${map.gpu}, in percent`), note(), plots[at])));
    fill(warnings, warningList(answer.warnings));
    return Promise.all(answer.maps.map((map, at) => drawMap(plots[at], map, widest)));
  }

  const request = () => (state.ran.crossover === "paper" ? { paper: true } : { setup: state.setup });
  const job = new LongJob("crossover", { doing: "Mapping", request, render, content: [conclusion, maps, warnings] });

  function run(which) {
    state.ran.crossover = which;
    job.start();
    changed();
  }

  function update(isOpen) {
    if (isOpen && !job.hasStarted) job.start();
    job.sync();
  }

  const about = "Mixed batching (MB) puts prompts and decodes in one step. Exclusive batching (EB) keeps them apart. The map takes one replica, and the lengths of up to 4,000 of your requests.";
  const actions = el("div.actions", {}, button("Map this set-up", () => run("own"), "primary"), button("Map the paper's", () => run("paper")));
  return { node: el("div", {}, el("div.heading", {}, el("div", {}, el("h2", {}, "Where does EB overtake MB?"), el("p.note", {}, about))), actions, job.node), update };
}

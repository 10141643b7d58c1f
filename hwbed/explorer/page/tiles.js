// The overview's six figures, each with the range in which the real one is expected.

import { el } from "./dom.js";
import { duration, FIGURES, LONG_MS, money, number, percent, range, sentence } from "./format.js";

function tile(name, figure, { unit = FIGURES[name].unit, label = FIGURES[name].label, exact = "", below }) {
  const isLong = unit === "ms" && figure?.value >= LONG_MS;
  const shown = isLong ? { value: figure.value / 1000, low: figure.low / 1000, high: figure.high / 1000 } : figure;
  return el(
    "div.tile",
    { "data-figure": name, "data-value": figure?.value },
    el("h3", {}, label),
    el("p.value", {}, el("b", {}, number(shown?.value)), " ", el("span", {}, figure && (isLong ? "s" : unit))),
    el("p.range", {}, figure && (figure.band ? `likely ${range(shown)}` : exact)),
    el("p.note", {}, below),
  );
}

function capacityTile({ figures, metrics }) {
  const capacity = figures.saturated_request_throughput;
  if (!capacity) return tile("request_throughput", figures.request_throughput, { below: `Up to ${number(metrics.peak_running)} in a batch` });
  const used = metrics.all_at_once ? "Every request is sent at once" : `The traffic is ${percent(metrics.load)} of it`;
  return tile("saturated_request_throughput", capacity, { below: metrics.all_at_once || metrics.load ? used : "" });
}

function standing(name, { figures, targets, metrics, close_to_target: close }) {
  const [value, target] = [figures[name]?.value, targets[name]];
  if (!target || value === undefined) return null;
  const isOver = value > target;
  if (!isOver && (metrics.overloaded || metrics.failed)) return null; // It holds only for a part of the traffic.
  const side = `${isOver ? "over" : "under"} the target of ${duration(target)}`;
  return close.includes(name) ? el("span.warn", {}, `Probably ${side}`) : el(`span.${isOver ? "bad" : "good"}`, {}, sentence(side));
}

function latencyTile(name, answer, other) {
  const usual = answer.figures[name] && `${other.startsWith("mean") ? "Mean" : "p99"} ${duration(answer.metrics[other])}`;
  return tile(name, answer.figures[name], { below: standing(name, answer) ?? usual });
}

function costTile({ figures }, { currency, isExample }) {
  const [cost, least] = [figures.cost_per_million, figures.cost_per_million_at_capacity];
  const hourly = cost && `${money(figures.cost_per_hour.value)} ${currency} an hour${isExample ? ", at an example price" : ""}`;
  return tile("cost_per_million", cost, {
    label: "Cost of a million output tokens",
    unit: currency,
    exact: least && `at capacity, ${range(least)}`,
    below: hourly || "Give the GPU's price to see the cost",
  });
}

export function tiles(answer, pricing) {
  const { figures, metrics } = answer;
  return [
    tile("output_throughput", figures.output_throughput, { unit: "tokens/s", label: "Output throughput", exact: "set by the traffic", below: `${number(metrics.total_token_throughput)} with the prompts` }),
    capacityTile(answer),
    costTile(answer, pricing),
    latencyTile("p99_ttft_ms", answer, "mean_ttft_ms"),
    latencyTile("p99_tpot_ms", answer, "mean_tpot_ms"),
    latencyTile("mean_e2el_ms", answer, "p99_e2el_ms"),
  ];
}

// The overview's six figures, each with the range in which the real one is expected.

import { el } from "./dom.js";
import { FIGURES, number, range } from "./format.js";

function tile(name, figure, { unit = FIGURES[name].unit, label = FIGURES[name].label, exact = "", below }) {
  return el(
    "div.tile",
    { "data-figure": name, "data-value": figure?.value },
    el("h3", {}, label),
    el("p.value", {}, el("b", {}, number(figure?.value)), " ", el("span", {}, figure && unit)),
    el("p.range", {}, figure && (figure.band ? `likely ${range(figure)}` : exact)),
    el("p.note", {}, below),
  );
}

function capacityTile({ figures, metrics }) {
  const capacity = figures.saturated_request_throughput;
  if (!capacity) return tile("request_throughput", figures.request_throughput, { below: `Up to ${number(metrics.peak_running)} in a batch` });
  const used = Math.round((100 * metrics.request_throughput) / capacity.value);
  return tile("saturated_request_throughput", capacity, { below: metrics.overloaded ? "The traffic exceeds it" : `The traffic takes ${used}% of it` });
}

function latencyTile(name, { figures, targets, metrics }, usual) {
  const [figure, target] = [figures[name], targets[name]];
  const mean = figures[name.replace("p99", "mean")];
  const isMet = figure?.value <= target && !metrics.overloaded;
  const verdict = target && figure && !metrics.failed && (isMet || figure.value > target) &&
    el(`span.${isMet ? "good" : "bad"}`, {}, `${isMet ? "Within" : "Over"} the target of ${number(target)}`);
  return tile(name, figure, { below: verdict || usual || (mean && `Mean ${number(mean.value)} ms`) });
}

function costTile({ figures }, { currency, isExample }) {
  const [cost, least] = [figures.cost_per_million, figures.cost_per_million_at_capacity];
  const hourly = cost && `${number(figures.cost_per_hour.value)} ${currency} an hour${isExample ? ", at an example price" : ""}`;
  return tile("cost_per_million", cost, {
    label: "A million output tokens",
    unit: currency,
    exact: least && `at capacity, ${range(least)}`,
    below: hourly || "Give the GPU's price to see the cost",
  });
}

export function tiles(answer, money) {
  const { figures, metrics } = answer;
  return [
    tile("output_throughput", figures.output_throughput, { unit: "tokens/s", label: "Output throughput", exact: "set by the traffic", below: `${number(metrics.total_token_throughput)} with the prompts` }),
    capacityTile(answer),
    costTile(answer, money),
    latencyTile("p99_ttft_ms", answer),
    latencyTile("p99_tpot_ms", answer),
    latencyTile("mean_e2el_ms", answer, `p99 ${number(metrics.p99_e2el_ms)} ms`),
  ];
}

// The present set-up's results. They follow every edit, whichever view is open, since they check the form.

import { Follower } from "./api.js";
import { memoryNodes, stepNodes } from "./breakdown.js";
import { pinButton } from "./compare.js";
import { el, fill } from "./dom.js";
import { count, number, percent } from "./format.js";
import { loadCurve } from "./load_curve.js";
import { FaultBanner, onRetry, warningList, worded } from "./messages.js";
import { currency, latest, priceOf, state } from "./state.js";
import { tiles } from "./tiles.js";

const BASES = {
  calibrated: "This GPU is calibrated for this engine and these sizes.",
  "public runs": "The constants rest on public runs of this GPU.",
  "carried over": "The constants are carried over from other set-ups.",
  "datasheet only": "Only this GPU's datasheet is known.",
};

function pills({ metrics, stack }) {
  const pill = (text, kind = "") => el(`span.pill.${kind}`, {}, text);
  return [
    metrics.overloaded && pill("Overloaded", "bad"),
    metrics.near_capacity && !metrics.overloaded && pill("Near its capacity", "warn"),
    Boolean(metrics.completed) && pill(`Serves ${number(metrics.request_throughput)} requests/s`),
    metrics.failed > 0 && pill(`${count(metrics.failed, "request")} failed`, "bad"),
    pill(stack),
    pill(`Simulated. Basis: ${metrics.basis}`),
  ];
}

function basisNodes({ metrics, assumptions }) {
  const said = `${BASES[metrics.basis]} A likely range holds nine in ten real runs like this one. For throughput that is a factor of ${number(1 + metrics.throughput_band)} (${percent(metrics.throughput_band)}) each way.`;
  return [said, ...assumptions].map((text) => el("li", {}, worded(text)));
}

/** `onanswer` is called when there are new values for the form's empty fields. */
export function overviewView(onanswer) {
  const [title, verdicts, figures, warnings] = [el("h2"), el("p.pills"), el("div.tiles"), el("div")];
  const [memory, steps, basis] = [el("section.card", { id: "memory" }), el("section.card", { id: "steps" }), el("ul")];
  const [curve, fault, pin] = [loadCurve(), new FaultBanner(), pinButton()];
  const waiting = el("p.waiting", { role: "status" }, "Simulating…");
  const results = el(
    "div.results.busyable",
    { id: "overview-results", hidden: true },
    el("div.heading", {}, el("div", { "aria-live": "polite" }, title, verdicts), pin.node),
    figures,
    warnings,
    curve.node,
    el("div.pair", {}, memory, steps),
    el("details.card", {}, el("summary", {}, "What these figures rest on"), basis),
  );

  function onreply({ answer, error }, { setup, money }) {
    waiting.hidden = true;
    results.classList.toggle("stale", Boolean(error));
    latest.isFaulty = Boolean(error);
    pin.sync();
    if (error) return fault.show(error, { hasResults: !results.hidden });
    fault.clear();
    const { rate, concurrency, speedup = 1 } = setup.workload;
    latest.overview = { ...answer, loads: { "workload.rate": rate, "workload.concurrency": concurrency, "workload.speedup": speedup } };
    results.hidden = false;
    fill(title, answer.headline);
    fill(verdicts, pills(answer));
    fill(figures, tiles(answer, money));
    fill(warnings, warningList(answer.warnings));
    fill(memory, memoryNodes(answer));
    fill(steps, stepNodes(answer));
    fill(basis, basisNodes(answer));
    onanswer();
    return curve.follower.isBusy ? undefined : curve.redraw(); // A new curve is drawn with these figures.
  }

  function onprogress(line) {
    if (line.waiting) waiting.textContent = "Starting the simulator. The very first start compiles it, which can take a minute.";
  }

  const follower = new Follower("overview", { onreply, onprogress, onbusy: (busy) => results.setAttribute("aria-busy", busy) });
  onRetry(() => [follower, curve.follower].forEach((each) => each.forget()));

  function update(isOpen, wasOpen) {
    const { price_per_hour: price, example } = priceOf(state.setup.gpu);
    follower.want({ setup: state.setup, price, money: { currency: currency(), isExample: example } });
    pin.sync();
    if (isOpen) curve.update();
    if (isOpen && !wasOpen) curve.redraw();
  }

  return { node: el("div", {}, fault.node, waiting, results), update };
}

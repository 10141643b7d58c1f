// A job that takes a while: its progress and its Cancel button, and its results, marked when they are stale.

import { ask } from "./api.js";
import { button, download, el, fill } from "./dom.js";
import { FaultBanner, onRetry, worded } from "./messages.js";

/** Runs one request at a time under a progress bar. A new one cancels the last. */
export class Runner {
  #bar = el("progress", { max: 1, "aria-label": "Progress" });
  #words = el("span");
  #stop = null;
  node = el("div.running", { hidden: true }, this.#words, this.#bar, button("Cancel", () => this.cancel()));

  get isRunning() {
    return Boolean(this.#stop);
  }

  cancel() {
    this.#stop?.abort();
  }

  /** Resolve to the reply, or to null if it was cancelled or replaced. */
  async run(job, request, doing) {
    this.cancel();
    const [stop, starter] = [(this.#stop = new AbortController()), document.activeElement];
    this.#words.textContent = doing;
    this.#bar.removeAttribute("value");
    this.node.hidden = false;
    const onprogress = ({ progress }) => progress && (this.#bar.value = progress);
    const reply = await ask(job, request, { signal: stop.signal, onprogress });
    if (this.#stop === stop) {
      if (this.node.contains(document.activeElement)) starter?.focus();
      [this.#stop, this.node.hidden] = [null, true];
    }
    return reply;
  }
}

export function reportButton(of, request, kind = "") {
  const [runner, fault] = [new Runner(), el("div.fault", { role: "alert" })];
  async function make() {
    const reply = await runner.run("report", { ...request(), of }, "Writing the report");
    fill(fault, reply?.error && worded(reply.error.message));
    if (reply?.answer) download(`${of === "overview" ? "serving" : of}-report.html`, reply.answer.html);
  }
  return [button("Download the report", make, kind), runner.node, fault];
}

/** `request()` gives the question as the state now has it, and `render(answer, request)` draws the answer. */
export class LongJob {
  runner = new Runner();
  #answered = null;
  #asked = null;
  #yaml = "";

  constructor(name, { doing, request, render, scope, content, placeFault = (error) => error }) {
    Object.assign(this, { name, doing, request, render, placeFault });
    this.fault = new FaultBanner(scope);
    this.outdated = el("div.banner", { hidden: true }, el("p", {}, "These results are stale: the settings have changed since."), button("Run again", () => this.start()));
    this.cancelled = el("div.banner", { hidden: true, role: "status" }, el("p", {}, "Cancelled."), button("Run again", () => this.start()));
    const scenario = button("Download the scenario", () => download(`${name}.yaml`, this.#yaml));
    const actions = el("div.actions", {}, scenario, reportButton(name, () => JSON.parse(this.#answered)));
    this.results = el("div.results", { id: `${name}-results`, hidden: true }, content, actions);
    this.node = el("div", {}, this.runner.node, this.fault.node, this.cancelled, this.outdated, this.results);
    onRetry(() => this.fault.node.hasChildNodes() && this.node.offsetParent && this.start());
  }

  get hasStarted() {
    return this.#asked !== null;
  }

  get isAskedAlready() {
    return this.#asked === JSON.stringify(this.request());
  }

  sync() {
    if (!this.isAskedAlready) this.fault.clear();
    const isStale = this.#answered !== JSON.stringify(this.request());
    const isExplained = this.runner.isRunning || this.fault.node.hasChildNodes() || !this.cancelled.hidden;
    this.results.classList.toggle("stale", isStale);
    this.results.setAttribute("aria-busy", this.runner.isRunning);
    this.outdated.hidden = !isStale || this.results.hidden || isExplained;
  }

  async start() {
    const text = (this.#asked = JSON.stringify(this.request()));
    this.cancelled.hidden = true;
    this.fault.clear();
    const running = this.runner.run(this.name, JSON.parse(text), this.doing);
    this.sync();
    const reply = await running;
    if (reply?.error) this.fault.show(this.placeFault(reply.error), { hasResults: !this.results.hidden });
    else if (reply) {
      [this.#answered, this.#yaml, this.results.hidden] = [text, reply.answer.yaml, false];
      await this.render(reply.answer, JSON.parse(text));
    } else this.cancelled.hidden = this.runner.isRunning;
    this.sync();
  }
}

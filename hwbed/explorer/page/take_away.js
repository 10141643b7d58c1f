// What the user keeps: a link, the scenario, the launch command and the report.

import { Follower } from "./api.js";
import { button, card, download, el } from "./dom.js";
import { listed, shownName } from "./format.js";
import { reportButton } from "./long_job.js";
import { FaultBanner, onRetry } from "./messages.js";
import { link, state } from "./state.js";

function copyButton(what, text, kind = "") {
  async function copy() {
    const words = await navigator.clipboard.writeText(text()).then(() => "Copied", () => "Select it, and copy it by hand");
    made.textContent = words;
    setTimeout(() => (made.textContent = `Copy the ${what}`), 2000);
  }
  const made = button(`Copy the ${what}`, copy, kind, { "aria-live": "polite" });
  return made;
}

function textCard(title, note, what, fileName) {
  const text = el("pre", { id: what, tabindex: 0 });
  const save = button(`Download the ${what}`, () => download(fileName(), text.textContent));
  return [card(title, note, text, el("div.actions", {}, copyButton(what, () => text.textContent), save)), text];
}

function linkNote() {
  const files = [...new Set(JSON.stringify(state).match(/"file:[0-9a-f]{16}\/(\\.|[^"\\])+"/g) ?? [])].map((each) => shownName(JSON.parse(each)));
  const needs = files.length ? ` It needs ${listed(files)}, which it does not hold: uploads stay on this machine.` : "";
  return `It restores this page, with its pins and prices, wherever hwbed explore runs at this address.${needs}`;
}

export function takeAwayView() {
  let scriptName = "";
  const [address, note] = [el("input.wide", { type: "text", readonly: true, "aria-label": "Link", onfocus: () => address.select() }), el("p.note")];
  const [yamlCard, yaml] = textCard("The scenario", ["For the same figures, run ", el("code", {}, "hwbed run serving.yaml"), "."], "scenario", () => "serving.yaml");
  const [scriptCard, script] = textCard("The launch command", "It starts the real server with these settings.", "command", () => scriptName);
  const report = card("The report", "One page with the conclusion, the figures and what they rest on. It opens anywhere.", el("div.actions", {}, reportButton("overview", () => ({ setup: state.setup }))));
  const [results, fault] = [el("div.results.busyable", { id: "export-results" }, el("div.pair", {}, yamlCard, scriptCard), report), new FaultBanner()];

  function onreply({ answer, error }) {
    results.classList.toggle("stale", Boolean(error));
    if (error) return fault.show(error, { hasResults: Boolean(scriptName) });
    [yaml.textContent, script.textContent, scriptName] = [answer.yaml, answer.script, answer.script_name];
    return fault.clear();
  }

  const follower = new Follower("export", { onreply, onbusy: (busy) => results.setAttribute("aria-busy", busy) });
  onRetry(() => follower.forget());

  function update(isOpen) {
    if (!isOpen) {
      follower.forget();
      return fault.clear();
    }
    [address.value, note.textContent] = [link(), linkNote()];
    return follower.want({ setup: state.setup });
  }

  const heading = el("div.heading", {}, el("div", {}, el("h2", {}, "Take it away"), el("p.note", {}, "A sweep, a map and a plan have their own scenario and report, under their results.")));
  return { node: el("div", {}, heading, card("A link", "", note, el("div.adding", {}, address, copyButton("link", link, "primary"))), fault.node, results), update };
}

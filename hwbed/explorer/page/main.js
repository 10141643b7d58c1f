// Starts the page: the form, a tab for each view, and the state from the address.

import { compareView } from "./compare.js";
import { crossoverView } from "./crossover.js";
import { button, el } from "./dom.js";
import { buildForm } from "./form.js";
import { notify, onRetry } from "./messages.js";
import { overviewView } from "./overview.js";
import { planView } from "./plan.js";
import { changed, onChange, opening, restore, state } from "./state.js";
import { sweepView } from "./sweep.js";
import { takeAwayView } from "./take_away.js";

const UNREADABLE = "This link is cut short or damaged, so the page shows its usual start.";
const byId = (id) => document.getElementById(id);

Object.assign(opening, await (await fetch("api/opening")).json());
notify(...(restore() ? (location.hash ? [] : opening.notes) : [UNREADABLE]));

const syncForm = buildForm(byId("form"));
// A view has a `node`, and `update(isOpen, wasOpen)`, which is called after every change of the state.
const views = [
  ["overview", "Overview", overviewView(syncForm)],
  ["compare", "Compare", compareView()],
  ["sweep", "Sweep", sweepView()],
  ["crossover", "EB or MB", crossoverView()],
  ["plan", "Plan", planView()],
  ["take-away", "Take away", takeAwayView()],
].map(([name, title, view]) => {
  const count = el("span.count");
  const tab = button([title, count], () => open(name), "", { role: "tab", id: `${name}-tab`, "aria-controls": name });
  const panel = el("div", { id: name, role: "tabpanel", "aria-labelledby": tab.id, hidden: true }, view.node);
  return { name, tab, count, panel, update: view.update };
});

function open(name) {
  state.tab = name;
  notify();
  changed();
}

function onTabKey(event) {
  const at = views.findIndex((view) => view.tab === event.target);
  const next = { ArrowRight: (at + 1) % views.length, ArrowLeft: at - 1, Home: 0, End: -1 }[event.key];
  if (next === undefined) return;
  event.preventDefault();
  views.at(next).tab.focus();
}

function update() {
  const opened = views.find((view) => view.name === state.tab) ?? views[0];
  syncForm();
  for (const view of views) {
    const [isOpen, wasOpen] = [view === opened, !view.panel.hidden];
    view.panel.hidden = !isOpen;
    view.tab.setAttribute("aria-selected", isOpen);
    view.tab.tabIndex = isOpen ? 0 : -1;
    view.count.textContent = (view.name === "compare" && state.pins.length) || "";
    view.update(isOpen, wasOpen);
    if (isOpen && !wasOpen) byId("views").scrollTop = 0;
  }
}

byId("tabs").append(...views.map((view) => view.tab));
byId("tabs").addEventListener("keydown", onTabKey);
byId("views").append(...views.map((view) => view.panel));
byId("skip").addEventListener("click", () => byId("views").focus());
addEventListener("popstate", () => {
  notify(...(restore() ? [] : [UNREADABLE]));
  changed();
});
onChange(update);
onRetry(update);
update();

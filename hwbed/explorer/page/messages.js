// The server's messages on the page: in the form's own words, beside their field, and above stale results.

import { upload } from "./api.js";
import { button, el, fill } from "./dom.js";
import { fieldOf } from "./fields.js";
import { FIGURES, sentence } from "./format.js";
import { isWithin } from "./paths.js";
import { state } from "./state.js";

const controls = [];
const retries = [];

/** Return text as nodes, with the settings that it names under their labels. */
export function worded(text) {
  return sentence(text.replace("no cell uses this setting", "this has no effect")).split(/(`[^`]+`|\b(?:engine|workload|gpu)\.[a-z_.]*[a-z])/).map((part, at) => {
    if (at % 2 === 0) return part;
    const key = part.replaceAll("`", "");
    const label = (fieldOf(key) ?? (Object.hasOwn(FIGURES, key) && FIGURES[key]))?.label;
    return label ? el("em", { title: key }, label) : el("code", {}, key);
  });
}

/** A control has `field`, `node`, `focus()` and `showFault(error)`. */
export function register(control) {
  controls.push(control);
}

export function onRetry(retry) {
  retries.push(retry);
}

export function retryAll() {
  for (const retry of retries) retry();
}

/** Return the control for a key: its own, the first inside it, or the nearest around it. */
function controlFor(key, scope) {
  const shown = controls.filter((each) => each.node.isConnected && !each.node.hidden);
  const near = [scope, document.getElementById("form")].flatMap((root) => shown.filter((each) => root?.contains(each.node)));
  const around = near.filter((each) => isWithin(key, each.field.key)).sort((a, b) => b.field.key.length - a.field.key.length);
  return around[0] ?? (key.includes(".") || key !== "workload" ? near.find((each) => isWithin(each.field.key, key)) : undefined);
}

export function chooseFile(accept, onchosen) {
  const input = el("input", { type: "file", accept, onchange: () => input.files[0] && onchosen(input.files[0]) });
  input.click();
}

function supplyButton(report) {
  async function supply(file) {
    const { answer, error } = await upload(file);
    if (error) report(error.message);
    else if (JSON.stringify(state).includes(answer.split("/")[0])) retryAll();
    else report(`${file.name} is not the file that the link was made with. To use it anyway, upload it in the form.`);
  }
  return button("Upload the file", () => chooseFile("", supply));
}

/** Shows one view's fault: in a banner, and beside the field that caused it, inside `scope` or the form. */
export class FaultBanner {
  node = el("div", { role: "alert" });
  #control = null;

  constructor(scope = null) {
    this.scope = scope;
  }

  clear() {
    this.#control?.showFault(null, this);
    this.#control = null;
    fill(this.node);
  }

  show(error, { hasResults = false, about = "" } = {}) {
    const control = error.key ? controlFor(error.key, this.scope) : undefined;
    if (control !== this.#control) this.clear();
    this.#control = control;
    control?.showFault(error, this);
    const text = el("p", {}, worded(error.question?.text ?? error.message));
    const title = about || control?.label() || error.key;
    const action = error.needs_file
      ? supplyButton((problem) => fill(text, worded(problem)))
      : control
        ? button(error.question ? "Answer it" : "Go to the field", () => control.focus())
        : button("Try again", retryAll);
    const stale = hasResults && el("p.note", {}, "The results below are stale: they are for the last settings that worked.");
    fill(this.node, el(`div.banner.${error.question ? "asking" : "bad"}`, {}, el("div", {}, title && el("strong", {}, title), text, stale), action));
  }
}

export function warningList(warnings) {
  return warnings.length > 0 && el("ul.warnings", {}, warnings.map((text) => el("li", {}, worded(text))));
}

export function notify(...texts) {
  const notices = document.getElementById("notices");
  const close = button("Close", () => fill(notices));
  fill(notices, texts.length > 0 && el("div.banner", {}, el("div", {}, texts.map((text) => el("p", {}, worded(text)))), close));
}

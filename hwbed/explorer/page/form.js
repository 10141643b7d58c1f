// The set-up's form: the common fields first, the rest in sections, and then any key that has no field.

import { commandButton } from "./command.js";
import { control } from "./controls.js";
import { button, el, refill } from "./dom.js";
import { edit, isOwnKey, read } from "./editing.js";
import { FIELDS, SECTIONS } from "./fields.js";
import { shownValue } from "./format.js";
import { isWithin, leaves, set } from "./paths.js";
import { PICKERS } from "./pickers.js";
import { state } from "./state.js";

const MOST_SHOWN = 60;

function section({ title, fields, isOpen }) {
  const [controls, given] = [fields.map((field) => control(field, PICKERS[field.kind])), el("span.given")];
  const node = el("details", { open: Boolean(isOpen) }, el("summary", {}, title, given), controls.map((each) => each.node));
  function sync() {
    for (const each of controls) each.sync();
    const many = isOpen ? 0 : fields.filter((field) => isOwnKey(field) && read(field) !== undefined).length;
    given.textContent = many ? `${many} set` : "";
    node.hidden = controls.every((each) => each.node.hidden);
  }
  return { node, sync };
}

/** Return the set-up's values that no field shows. They come from a scenario or from a command. */
export function otherSettings() {
  const hasField = (key) => FIELDS.some((field) => field.key !== "gpu" && isWithin(field.key, key));
  const isGpusOwn = ([first, second]) => first === "gpu" && (!state.setup.gpu.base || ["base", "name"].includes(second));
  return leaves(state.setup).filter(([steps]) => !hasField(steps.join(".")) && !isGpusOwn(steps));
}

function otherSection() {
  const list = el("ul.others");
  const node = el("details", { open: true }, el("summary", {}, "Other settings"), list);
  function row([steps, value]) {
    const key = steps.join(".");
    const remove = button("Remove", () => edit(() => set(state.setup, steps, undefined)), "quiet", { "aria-label": `Remove ${key}`, "data-focus": key });
    return el("li", {}, el("code", {}, `${key}: ${shownValue(value).slice(0, MOST_SHOWN)}`), remove);
  }
  function sync() {
    const others = otherSettings();
    node.hidden = !others.length;
    refill(list, others.map(row));
  }
  return { node, sync };
}

/** Build the form, and return what brings it up to date. */
export function buildForm(root) {
  const sections = [...SECTIONS.map(section), otherSection()];
  root.append(commandButton(), ...sections.map((each) => each.node));
  return () => sections.forEach((each) => each.sync());
}

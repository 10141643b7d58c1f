// Turns a field into a labelled control that follows the state, and has room for a message.

import { el, fill, newId } from "./dom.js";
import { defaultOf, isOwnKey, isShown, now, read, write } from "./editing.js";
import { shownValue, typedNumber } from "./format.js";
import { register, worded } from "./messages.js";

const TYPING_MS = 300;

/** A box whose text counts after a pause in the typing, or at once on Enter or on leaving it. */
function textBox(field, id, parse, show) {
  let [timer, typed] = [null, null];
  function commit() {
    clearTimeout(timer);
    timer = null;
    const text = input.value.trim();
    const value = text || field.required ? parse(text) : undefined;
    typed = JSON.stringify(value);
    if (typed !== JSON.stringify(read(field))) write(field, value);
  }
  function wait() {
    clearTimeout(timer);
    timer = setTimeout(commit, TYPING_MS);
  }
  const input = el("input", { id, type: "text", autocomplete: "off", spellcheck: "false", oninput: wait, onchange: commit });
  function sync() {
    const [value, usual] = [read(field), defaultOf(field)];
    const isBeingTyped = document.activeElement === input && (timer || typed === JSON.stringify(value));
    if (!isBeingTyped) input.value = value === undefined ? "" : show(value);
    input.placeholder = usual === undefined ? "" : show(usual);
  }
  return { input, sync };
}

function slider(field) {
  const { steps } = field;
  const input = el("input", { type: "range", min: 0, max: steps.length - 1, "aria-label": `${field.label} slider` });
  input.addEventListener("input", () => write(field, steps[input.value]));
  function sync() {
    const value = read(field) ?? defaultOf(field);
    if (typeof value !== "number") return;
    const gaps = steps.map((step) => Math.abs(step - value));
    input.value = gaps.indexOf(Math.min(...gaps));
    input.style.setProperty("--filled", `${(100 * input.value) / input.max}%`);
    input.setAttribute("aria-valuetext", `${shownValue(value)} ${now(field.unit) ?? ""}`);
  }
  return { input, sync };
}

function numberBody(field, id) {
  const [box, unit] = [textBox(field, id, typedNumber, shownValue), el("span.unit", { id: `${id}-unit` })];
  const sliding = field.steps && slider(field);
  box.input.inputMode = "decimal";
  function sync() {
    unit.textContent = now(field.unit) ?? "";
    box.sync();
    sliding?.sync();
  }
  return { input: box.input, nodes: [el("span.amount", {}, box.input, unit), sliding?.input], sync };
}

function textBody(field, id) {
  const box = textBox(field, id, (text) => text, String);
  return { ...box, nodes: [box.input] };
}

/** Values apart by commas or spaces. "000" stays text, so that "1,000" is refused and not read as 1 and 0. */
function listBody(field, id) {
  const item = (text) => (/^0\d/.test(text) ? `,${text}` : typedNumber(text));
  const parse = (text) => text.split(/[\s,;]+/).filter(Boolean).map(item);
  const word = (each) => (typeof each === "object" ? (each?.name ?? "") : String(each).replace(/^,/, ""));
  const box = textBox(field, id, parse, (list) => (Array.isArray(list) ? list.map(word).join(", ") : String(list)));
  return { ...box, nodes: [box.input] };
}

export function choiceBody(field, id) {
  let choices = [];
  const input = el("select", { id, onchange: () => write(field, structuredClone(choices[input.selectedIndex][0])) });
  function sync() {
    const [value, usual] = [read(field), defaultOf(field)];
    const withUsual = ([each, label]) => [each, label === "Default" && usual !== undefined ? `Default (${shownValue(usual)})` : label];
    const fresh = now(field.choices).map(withUsual);
    const at = () => fresh.findIndex(([each]) => JSON.stringify(each) === JSON.stringify(value));
    if (at() < 0) fresh.unshift([value, value === undefined ? "Choose one" : shownValue(value)]);
    if (JSON.stringify(fresh) !== JSON.stringify(choices)) fill(input, fresh.map(([, label]) => el("option", {}, label)));
    choices = fresh;
    input.selectedIndex = at();
  }
  return { input, nodes: [input], sync };
}

const BODIES = { number: numberBody, text: textBody, list: listBody, choice: choiceBody };

/** `makeBody(field, id, report)` gives `{input, nodes, sync}`, and may give `faultNodes(error)`. */
export function control(field, makeBody = BODIES[field.kind]) {
  const [id, faults] = [newId(), new Map()];
  const [help, fault] = [el("p.help", { id: `${id}-help` }), el("div.fault", { id: `${id}-fault` })];
  const label = el("label", { for: id, title: isOwnKey(field) && field.key }, field.label);

  function showFault(error, source) {
    if (error) faults.set(source, error);
    else faults.delete(source);
    const shown = [...faults.values()].at(-1);
    fill(fault, shown && (body.faultNodes?.(shown) || worded(shown.message)));
    body.input.setAttribute("aria-invalid", Boolean(shown));
    if (error) node.closest("details")?.setAttribute("open", "");
    if (error?.question) fault.scrollIntoView({ block: "nearest" });
  }

  function sync() {
    node.hidden = !isShown(field);
    if (node.hidden) return;
    help.textContent = now(field.help) || "";
    body.sync();
  }

  const body = makeBody(field, id, (error) => showFault(error, "own"));
  const node = el(`div.field.${field.kind}`, { "data-key": field.key }, label, body.nodes, help, fault);
  body.input.setAttribute("aria-describedby", `${id}-unit ${help.id} ${fault.id}`);
  const made = { field, node, sync, showFault, label: () => field.label, focus: () => (fault.querySelector("button, select") ?? body.input).focus() };
  register(made);
  return made;
}

// The controls that may take a file: the model, the GPU and the trace.

import { upload } from "./api.js";
import { choiceBody } from "./controls.js";
import { button, el, newId } from "./dom.js";
import { edit, write } from "./editing.js";
import { sentence, shownName } from "./format.js";
import { chooseFile } from "./messages.js";
import { get, set } from "./paths.js";
import { gpuName, opening, state } from "./state.js";

const GENERATED = { requests: 10000, input_tokens: { lognormal: { mean: 1000, sigma: 0.8 } }, output_tokens: { gamma: { mean: 220, shape: 2 } } };

function uploadButton(label, accept, report, onuploaded, attributes) {
  async function send(file) {
    made.setAttribute("aria-busy", true);
    const { answer, error } = await upload(file);
    made.removeAttribute("aria-busy");
    report(error);
    if (answer) onuploaded(answer);
  }
  const made = button(label, () => chooseFile(accept, send), "quiet", attributes);
  return made;
}

/** Keeps what has been chosen in this tab on offer, so that an upload is not lost by trying another. */
function remembering(shipped, current, nameOf) {
  const others = new Map();
  return () => {
    const name = current() && nameOf(current());
    if (name && !shipped().some((each) => nameOf(each) === name)) others.set(name, others.get(name) ?? structuredClone(current()));
    return [...others.values(), ...shipped()];
  };
}

function modelBody(field, id, report) {
  const models = remembering(() => opening.models, () => get(state.setup, field.key), String);
  const usual = field.usual ? [[undefined, field.usual]] : [];
  const select = choiceBody({ ...field, choices: () => [...usual, ...models().map((name) => [name, shownName(name)])] }, id);
  const hubId = el("input.wide", { type: "text", hidden: true, placeholder: "owner/name, then Enter", "aria-label": "Hugging Face id", spellcheck: "false" });
  hubId.addEventListener("change", () => hubId.value.trim() && write(field, hubId.value.trim()));
  function askForId() {
    hubId.hidden = false;
    hubId.focus();
  }
  const config = uploadButton(field.upload ?? "Upload a config", ".json", report, (file) => write(field, file));
  return { ...select, nodes: [select.input, el("div.links", {}, button("Use a Hub id", askForId, "quiet"), config), hubId] };
}

/** The shipped GPUs, and those that the scenario or an upload brought. */
export const knownGpus = (() => {
  const shipped = () => opening.gpus.map((base) => ({ base }));
  const seen = remembering(shipped, () => state.setup.gpu, gpuName);
  return () => [...new Map([...state.plan.gpus, ...seen()].map((gpu) => [gpuName(gpu), gpu])).values()];
})();

function gpuBody(field, id, report) {
  const choices = () => knownGpus().map((gpu) => [gpuName(gpu), shownName(gpuName(gpu))]).sort(([, a], [, b]) => a.localeCompare(b));
  const choose = (name) => (state.setup.gpu = structuredClone(knownGpus().find((gpu) => gpuName(gpu) === name)));
  const select = choiceBody({ ...field, choices, read: () => gpuName(state.setup.gpu), write: choose }, id);
  const profile = uploadButton("Upload a profile", ".yaml,.yml", report, (file) => write(field, { base: file }));
  return { ...select, nodes: [select.input, el("div.links", {}, profile)] };
}

/** Put the reader's question with its choices: buttons for one setting, and a list each for several. */
function questionNodes({ text, keys, choices }, onanswered) {
  function settle(answers) {
    onanswered();
    edit(() => keys.forEach((key, at) => set(state.setup, key, answers[at])));
  }
  const asked = el("p", {}, sentence(text));
  if (keys.length === 1) return el("div.question", {}, asked, el("div.links", {}, choices.map((each) => button(String(each), () => settle([each])))));
  const selects = keys.map(() => el("select", { id: newId() }, ["Choose one", ...choices].map((each) => el("option", {}, each))));
  const labelled = selects.map((select, at) => [el("label", { for: select.id }, keys[at].endsWith("input_column") ? "Prompt tokens" : "Output tokens"), select]);
  function use() {
    const open = selects.find((select) => !select.selectedIndex);
    if (open) open.focus();
    else settle(selects.map((select) => choices[select.selectedIndex - 1]));
  }
  return el("div.question", {}, asked, labelled, button("Use these columns", use));
}

function traceBody(field, id, report) {
  const use = (file) => edit(() => (state.setup.workload = { trace: { file } }));
  function drop() {
    const { rate, concurrency } = state.setup.workload;
    edit(() => (state.setup.workload = { ...structuredClone(GENERATED), ...(concurrency ? { concurrency } : { rate: rate ?? 10 }) }));
    input.focus();
  }
  const input = uploadButton("", "", report, use, { id, "aria-label": "Upload a trace" });
  const [name, remove] = [el("span.file"), button("Remove", drop, "quiet", { "aria-label": "Remove the trace" })];
  function sync() {
    const file = get(state.setup, field.key);
    name.textContent = name.title = file ? shownName(file) : "";
    input.textContent = file ? "Upload another" : "Upload a trace";
    remove.hidden = !file;
  }
  const faultNodes = (error) => error.question && questionNodes(error.question, () => input.focus());
  return { input, nodes: [name, el("div.links", {}, input, remove)], sync, faultNodes };
}

export const PICKERS = { model: modelBody, gpu: gpuBody, trace: traceBody };

// The dialog that takes a server's command line, and makes it the set-up.

import { ask } from "./api.js";
import { button, el, fill } from "./dom.js";
import { notify, worded } from "./messages.js";
import { leap, state } from "./state.js";

export function commandButton() {
  const example = "vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2 --kv-cache-dtype fp8";
  const text = el("textarea", { id: "pasted", rows: 7, placeholder: example, spellcheck: "false", "aria-describedby": "command-fault" });
  const fault = el("div.fault", { id: "command-fault", role: "alert" });
  let stop = null;

  async function load() {
    stop?.abort();
    stop = new AbortController();
    use.setAttribute("aria-busy", true);
    const reply = await ask("command", { text: text.value, setup: state.setup }, { signal: stop.signal });
    use.removeAttribute("aria-busy");
    fill(fault, reply?.error && worded(reply.error.message));
    if (!reply?.answer) return;
    dialog.close();
    leap(() => (state.setup = reply.answer.setup));
    notify(...reply.answer.notes);
  }

  const use = button("Use this server", load, "primary");
  const dialog = el(
    "dialog",
    { "aria-labelledby": "command-title", onclose: () => stop?.abort() },
    el("h2", { id: "command-title" }, "Paste a server's command"),
    el("label.note", { for: "pasted" }, "A command of vLLM, SGLang or TensorRT-LLM. It is read, and never run. Your GPU and traffic stay as they are."),
    text,
    fault,
    el("div.actions", {}, use, button("Cancel", () => dialog.close())),
  );
  document.body.append(dialog);
  return button(["Paste a ", el("code", {}, "vllm serve"), " command"], () => dialog.showModal(), "paste");
}

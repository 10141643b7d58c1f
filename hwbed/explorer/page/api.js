// Asks the server. A job lasts as long as its request, so to abort the request is to cancel the job.

import { opening } from "./state.js";

const PATIENCE_MS = 400;
const fault = (message) => ({ error: { message, key: "" } });
const GONE = fault("The page cannot reach hwbed. Is `hwbed explore` still running?");

/** Resolve to `{answer}` or `{error}`, or to null if it was aborted. */
export async function ask(job, request, { signal, onprogress } = {}) {
  try {
    const response = await fetch(`api/${job}`, { method: "POST", body: JSON.stringify(request), signal });
    if (!response.headers.get("content-type")?.includes("json")) return fault(await response.text());
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let [rest, reply] = ["", GONE];
    for (let part; !(part = await reader.read()).done; ) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines.map((each) => JSON.parse(each))) {
        if (line.answer || line.error) reply = line;
        else onprogress?.(line);
      }
    }
    return signal?.aborted ? null : reply;
  } catch {
    return signal?.aborted ? null : GONE;
  }
}

export async function upload(file) {
  const most = opening.limits.upload_bytes;
  if (file.size > most) {
    return fault(`an upload may have ${most / 1e6} MB at most. Name it in a scenario, and start \`hwbed explore SCENARIO\`.`);
  }
  try {
    const response = await fetch(`api/upload?name=${encodeURIComponent(file.name)}`, { method: "POST", body: file });
    return await response.json();
  } catch {
    return GONE;
  }
}

/**
 * Follows a question that keeps changing, as under a slider. One request runs at a time, so answers
 * cannot pass each other. A slow one is cancelled for the newest, and those between are never sent.
 */
export class Follower {
  #wanted = null;
  #running = null;

  constructor(job, { onreply, onbusy, onprogress }) {
    Object.assign(this, { job, onreply, onbusy, onprogress });
  }

  get isBusy() {
    return Boolean(this.#running);
  }

  want(request) {
    const text = JSON.stringify(request);
    if (text === this.#wanted) return;
    this.#wanted = text;
    this.onbusy(true);
    if (!this.#running) this.#run();
    else {
      const { stop, since } = this.#running;
      setTimeout(() => stop.abort(), since + PATIENCE_MS - performance.now());
    }
  }

  /** Make the next `want` ask again, though its request is the same. */
  forget() {
    this.#wanted = null;
  }

  async #run() {
    const [text, stop] = [this.#wanted, new AbortController()];
    this.#running = { stop, since: performance.now() };
    const request = JSON.parse(text);
    const reply = await ask(this.job, request, { signal: stop.signal, onprogress: this.onprogress });
    const isFinal = this.#wanted === null || (reply && text === this.#wanted);
    this.#running = null;
    if (!isFinal) this.#run();
    try {
      if (reply?.answer || (reply && isFinal)) await this.onreply(reply, request);
    } finally {
      if (!this.#running) this.onbusy(false);
    }
  }
}

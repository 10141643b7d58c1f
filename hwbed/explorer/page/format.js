// Numbers and names as a reader wants them.

const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
/** From here on a time reads better in seconds. */
export const LONG_MS = 10_000;

/** Three significant digits or more, as in the reports. */
export function number(value) {
  if (value == null) return "–";
  return Math.abs(value) >= 100 ? whole.format(value) : short.format(value);
}

export const money = (value) => (value >= 1 && value < 100 ? value.toFixed(2) : number(value));
export const percent = (share) => `${whole.format(100 * share)}%`;
export const rounded = (value, digits = 2) => Number(value.toPrecision(digits));
export const range = (figure) => `${number(figure.low)} to ${number(figure.high)}`;
export const duration = (ms) => (ms >= LONG_MS ? `${number(ms / 1000)} s` : `${number(ms)} ms`);
export const sentence = (text) => text.replace(/^(?!pd |eb |mb )[a-z]+(?=[ ,])/, (word) => word[0].toUpperCase() + word.slice(1));
export const count = (many, noun) => `${number(many)} ${noun}${many === 1 ? "" : "s"}`;

export function listed(names) {
  return names.length < 2 ? names.join("") : `${names.slice(0, -1).join(", ")} and ${names.at(-1)}`;
}

/** An uploaded file is `file:DIGEST/NAME` in the state, and NAME on the page. */
export const shownName = (name) => String(name ?? "").replace(/^file:[0-9a-f]+\//, "");

export function shownValue(value) {
  if (typeof value === "boolean") return value ? "on" : "off";
  if (typeof value === "number") return value.toLocaleString("en-US", { maximumFractionDigits: 10 });
  return typeof value === "string" ? shownName(value) : JSON.stringify(value);
}

/** Return the number that was typed. Anything else stays text, for the server to name its fault. */
export function typedNumber(text) {
  const digits = /^[1-9]\d{0,2}(,\d{3})+$/.test(text) ? text.replaceAll(",", "") : text;
  const isNumber = /^-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(digits) && Number.isFinite(Number(digits));
  return isNumber ? Number(digits) : text;
}

/** The figures that jobs return: a label, a unit, and a name that is short enough for an axis. */
export const FIGURES = {
  output_throughput: { label: "Throughput", unit: "output tokens/s" },
  total_token_throughput: { label: "Input and output throughput", unit: "tokens/s" },
  request_throughput: { label: "Requests served", unit: "requests/s" },
  saturated_request_throughput: { label: "Capacity", unit: "requests/s" },
  p99_ttft_ms: { label: "Time to first token, p99", unit: "ms" },
  mean_ttft_ms: { label: "Time to first token, mean", unit: "ms" },
  p99_tpot_ms: { label: "Time per output token, p99", unit: "ms" },
  mean_tpot_ms: { label: "Time per output token, mean", unit: "ms" },
  mean_e2el_ms: { label: "Whole request, mean", unit: "ms" },
  cost_per_hour: { label: "Cost an hour", unit: "", isMoney: true },
  cost_per_million: { label: "Cost of a million output tokens", unit: "", isMoney: true },
  cost_per_million_at_capacity: { label: "The same at capacity", unit: "", isMoney: true },
};

// The set-up's fields, in the order of the form. `key` is the scenario's key.
//
// `steps` gives a number a slider, `when` says whether a field applies, `required` keeps an emptied field
// from meaning its default, and `read` and `write` are for a field that stands for more than one key.

import { rounded } from "./format.js";
import { get, set } from "./paths.js";
import { currency, opening, priceOf, setPrice, state } from "./state.js";

const ROUND = [1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.8, 2, 2.2, 2.5, 2.8, 3, 3.5, 4, 4.5, 5, 6, 7, 8, 9];

function roundSteps(least, most, isWhole = true) {
  const all = [-2, -1, 0, 1, 2, 3, 4, 5, 6].flatMap((power) => ROUND.map((each) => rounded(each * 10 ** power)));
  return all.filter((each) => least <= each && each <= most && (!isWhole || Number.isInteger(each)));
}

const doublings = (least, most) => Array.from({ length: Math.log2(most / least) + 1 }, (_, at) => least * 2 ** at);
const evenSteps = (least, most, step) =>
  Array.from({ length: Math.round((most - least) / step) + 1 }, (_, at) => rounded(least + at * step, 6));

const value = (key) => get(state.setup, key);
const has = (key) => value(key) !== undefined;
const is = (key, ...choices) => () => choices.includes(value(key));
const hasTrace = () => has("workload.trace");
const number = (key, label, more) => ({ kind: "number", key, label, ...more });
const choice = (key, label, choices, more) => ({ kind: "choice", key, label, choices, ...more });
const flag = (key, label, more) => choice(key, label, [[undefined, "Default"], [true, "On"], [false, "Off"]], more);
const text = (key, label, more) => ({ kind: "text", key, label, ...more });
const plain = (...names) => names.map((name) => [name, name]);

function lengths(name, label) {
  const key = `workload.${name}`;
  const shape = () => Object.keys(value(key) ?? {})[0];
  const typical = (mean) => ({
    lognormal: { mean, sigma: 0.8 },
    gamma: { mean, shape: 2 },
    uniform: [Math.ceil(mean / 2), Math.ceil(1.5 * mean)],
    geometric: mean,
    fixed: mean,
  });
  function reshape(chosen) {
    const old = value(key)?.[shape()];
    const mean = Array.isArray(old) ? (old[0] + old[1]) / 2 : (old?.mean ?? old);
    set(state.setup, key, { [chosen]: typical(Math.round(mean) || 500)[chosen] });
  }
  const part = (path, words, more) =>
    number(`${key}.${path}`, `${label}${words}`, { required: true, when: () => shape() === path.split(".")[0], ...more });
  const tokens = { unit: "tokens", steps: roundSteps(4, 100_000) };
  const shapes = [
    ["lognormal", "Long tail (lognormal)"],
    ["gamma", "Skewed (gamma)"],
    ["uniform", "Even (uniform)"],
    ["geometric", "Geometric"],
    ["fixed", "All the same"],
  ];
  return {
    common: [
      ...["lognormal.mean", "gamma.mean", "geometric"].map((path) => part(path, ", mean", tokens)),
      part("fixed", "", tokens),
      part("uniform.0", ", least", { ...tokens, isSwept: false }),
      part("uniform.1", ", most", { ...tokens, isSwept: false }),
    ],
    more: [
      choice(`${key}.<shape>`, `Spread of ${label.toLowerCase()}s`, shapes, { read: shape, write: reshape, when: () => has(key) }),
      part("lognormal.sigma", ", sigma", { steps: evenSteps(0, 2, 0.1), help: "Of the logarithm" }),
      part("gamma.shape", ", shape", { steps: roundSteps(0.2, 20, false), help: "Less is more skewed" }),
    ],
  };
}

const LOADS = { rate: 10, concurrency: 64 };
const load = () => Object.keys(LOADS).find((name) => has(`workload.${name}`));

function setLoad(chosen) {
  for (const [name, usual] of Object.entries(LOADS)) set(state.setup, `workload.${name}`, name === chosen ? usual : undefined);
}

const SPECULATION = "engine.speculative_config";
const speculates = () => has(`${SPECULATION}.method`);
const [prompts, outputs] = [lengths("input_tokens", "Prompt length"), lengths("output_tokens", "Output length")];
const replays = () => hasTrace() && !load();
const ofTrace = { when: hasTrace, default: "found in the file" };

const SERVER = [
  { kind: "model", key: "model", label: "Model" },
  { kind: "gpu", key: "gpu", label: "GPU" },
  choice("stack", "Engine", () => opening.stacks.map(([name, title]) => [name === "vllm" ? undefined : name, title]), {
    read: () => (value("stack") === "vllm" ? undefined : value("stack")),
  }),
  number("engine.tensor_parallel_size", "Tensor-parallel GPUs", { default: 1, steps: doublings(1, 16), sweep: [1, 2, 4, 8] }),
  number("replicas", "Replicas", { default: 1, steps: roundSteps(1, 60), sweep: [1, 2, 3, 4, 6, 8] }),
];

const TRAFFIC = [
  choice(
    "workload.<load>",
    "Requests come",
    () => [
      ["rate", "At a rate"],
      ["concurrency", "From clients that wait"],
      [undefined, hasTrace() ? "At the trace's times" : has("workload.phases") ? "As in the phases" : "All at once"],
    ],
    { read: load, write: setLoad },
  ),
  number("workload.rate", "Arrival rate", {
    unit: "requests/s",
    required: true,
    steps: roundSteps(0.1, 1000, false),
    when: () => load() === "rate",
  }),
  number("workload.concurrency", "Clients", {
    required: true,
    steps: roundSteps(1, 4000),
    sweep: doublings(8, 1024),
    when: () => load() === "concurrency",
  }),
  number("workload.speedup", "Replay speed", { unit: "×", default: 1, steps: roundSteps(0.1, 100, false), when: replays }),
  ...prompts.common,
  ...outputs.common,
  { kind: "trace", key: "workload.trace.file", label: "Trace" },
];

const ENGINE = [
  choice("engine.quantization", "Weights", [
    [undefined, "As in the checkpoint"],
    ["fp8", "FP8"],
    ["nvfp4", "NVFP4"],
    ["mxfp4", "MXFP4"],
    ["mixfp4", "MixFP4"],
    ["awq", "INT4 (AWQ)"],
    ["int8", "INT8"],
  ]),
  choice("engine.kv_cache_dtype", "KV cache", [[undefined, "Default"], ["fp8", "FP8"], ["bfloat16", "16 bits"]]),
  number("engine.max_num_seqs", "Batch limit", { unit: "requests", steps: doublings(1, 4096), sweep: doublings(16, 1024) }),
  number("engine.max_num_batched_tokens", "Token budget", { unit: "a step", steps: doublings(256, 65536), sweep: doublings(1024, 32768) }),
  number("engine.max_model_len", "Longest request", { unit: "tokens", steps: doublings(1024, 1048576), sweep: doublings(2048, 32768) }),
  flag("engine.allow_long_max_model_len", "Past the model's limit", { default: false, when: () => has("engine.max_model_len") }),
  number("engine.gpu_memory_utilization", "Share of GPU memory", { steps: evenSteps(0.3, 1, 0.01), sweep: evenSteps(0.5, 0.95, 0.05) }),
  number("engine.kv_cache_tokens", "KV cache holds", { unit: "tokens", default: "what fits", sweep: doublings(50_000, 800_000) }),
  flag("engine.enable_prefix_caching", "Prefix caching"),
  flag("engine.enable_chunked_prefill", "Chunked prefill"),
  flag("engine.async_scheduling", "Plan steps ahead"),
  flag("engine.enforce_eager", "Run without CUDA graphs", { default: false }),
  number("engine.kv_offloading_size", "Cache in CPU memory", { unit: "GiB", default: "none", sweep: doublings(16, 512) }),
  number("engine.stream_interval", "Stream in chunks of", { unit: "tokens", sweep: [1, 2, 5, 10, 20] }),
];

const SCHEDULING = [
  choice("scheduler.name", "Scheduler", () => [
    [undefined, "The engine's own"],
    ["mb", "Mixed batching (MB)"],
    ["eb", "Exclusive batching (EB)"],
    ["eb+", "Hybrid (EB+)"],
    ["prefill-first", "Prefill first"],
    ["pd", "Prefill on GPUs apart"],
    ...plain(...opening.schedulers),
  ], { read: () => (value("scheduler.name") === "default" ? undefined : value("scheduler.name")) }),
  number("scheduler.theta", "Refill at free share", {
    default: "estimated",
    sweep: evenSteps(0.1, 0.9, 0.1),
    when: is("scheduler.name", "eb", "eb+"),
  }),
  number("scheduler.prefill_share", "Share that prefills", { default: 0.5, steps: evenSteps(0.05, 0.95, 0.05), when: is("scheduler.name", "pd") }),
  number("scheduler.transfer_gb_s", "KV is sent at", { unit: "GB/s", default: "the link's", sweep: doublings(2, 256), when: is("scheduler.name", "pd") }),
  choice("router", "Router", [[undefined, "Least loaded"], ["round-robin", "Round robin"], ["prefix-aware", "Prefix aware"]], {
    when: () => (value("replicas") ?? 1) !== 1 || (value("engine.data_parallel_size") ?? 1) !== 1,
  }),
  number("engine.pipeline_parallel_size", "Pipeline stages", { default: 1, steps: doublings(1, 8), sweep: [1, 2, 4] }),
  number("engine.data_parallel_size", "Data-parallel ranks", { default: 1, steps: doublings(1, 16), sweep: [1, 2, 4, 8] }),
  flag("engine.enable_expert_parallel", "Whole experts on each GPU", { default: false }),
  choice(`${SPECULATION}.method`, "Speculative decoding", [
    [undefined, "Off"],
    ["mtp", "The model's MTP layer"],
    ["eagle3", "EAGLE-3"],
    ["eagle", "EAGLE"],
    ["ngram", "N-gram lookup"],
    ["draft_model", "A draft model"],
  ]),
  { kind: "model", key: `${SPECULATION}.model`, label: "Draft model", when: is(`${SPECULATION}.method`, "draft_model") },
  number(`${SPECULATION}.num_speculative_tokens`, "Tokens drafted", { default: 1, steps: evenSteps(1, 8, 1), sweep: [1, 2, 3, 4, 6], when: speculates }),
  number(`${SPECULATION}.acceptance_length`, "Tokens gained a step", { default: "published", sweep: evenSteps(1, 2, 0.2), when: speculates }),
];

const MORE_TRAFFIC = [
  number("workload.requests", "Requests simulated", { steps: roundSteps(100, 1_000_000) }),
  ...prompts.more,
  ...outputs.more,
  number("workload.burstiness", "Evenness of arrivals", {
    default: 1,
    steps: roundSteps(0.05, 10, false),
    help: "1 is Poisson, and less is burstier",
    when: () => load() === "rate",
  }),
  number("workload.shared_prefix.tokens", "Shared system prompt", { unit: "tokens", default: "none", sweep: doublings(64, 2048) }),
  number("workload.conversation.turns.fixed", "Turns a conversation", {
    default: "none",
    sweep: [1, 2, 4, 8],
    help: "A prompt's length is then what a turn adds",
    when: () => !hasTrace() && (!has("workload.conversation.turns") || has("workload.conversation.turns.fixed")),
  }),
  number("workload.conversation.think_s.exponential", "Pause between turns", {
    unit: "s, mean",
    default: "none",
    sweep: doublings(1, 64),
    when: () => has("workload.conversation.turns"),
  }),
  number("seed", "Random seed", { default: 0, isSwept: false }),
];

const READING = [
  text("workload.trace.input_column", "Column of prompt tokens", ofTrace),
  text("workload.trace.output_column", "Column of output tokens", ofTrace),
  { kind: "model", key: "workload.trace.tokenizer", label: "Tokenizer, for text", usual: "The model's", upload: "Upload one", when: hasTrace },
  text("workload.trace.time_column", "Column of arrival times", ofTrace),
  choice("workload.trace.time_unit", "Unit of those times", [[undefined, "Found in the file"], ...plain("ns", "us", "ms", "s", "min", "h", "d")], { when: replays }),
  choice("workload.trace.date_order", "Order of dates", [[undefined, "Found in the file"], ...plain("day-first", "month-first", "year-first")], ofTrace),
  choice("workload.trace.decimal_mark", "Decimal mark", [[undefined, "Found in the file"], ...plain("point", "comma")], ofTrace),
  text("workload.trace.time_zone", "Time zone", { when: hasTrace, default: "as written" }),
  text("workload.trace.conversation_column", "Column of conversation ids", { when: hasTrace, default: "none" }),
  flag("workload.trace.keep_bursts", "Equal times arrive at once", { default: false, when: replays }),
];

const gpusOfReplica = () => ["tensor", "pipeline", "data"].reduce((all, each) => all * (value(`engine.${each}_parallel_size`) ?? 1), 1);

const WHAT_IF = [
  number("gpu.memory_bandwidth_gb_s", "Memory bandwidth", { unit: "GB/s", steps: roundSteps(200, 20_000) }),
  number("gpu.memory_gb", "Memory", { unit: "GB", steps: roundSteps(8, 600) }),
  number("gpu.tflops.bf16", "16-bit arithmetic", { unit: "TFLOP/s", steps: roundSteps(50, 6000) }),
  number("gpu.tflops.fp8", "FP8 arithmetic", { unit: "TFLOP/s", steps: roundSteps(100, 10_000), when: is("engine.quantization", "fp8") }),
  number("gpu.tflops.fp4", "FP4 arithmetic", { unit: "TFLOP/s", steps: roundSteps(200, 20_000), when: is("engine.quantization", "nvfp4", "mxfp4", "fp4") }),
  number("gpu.link.bandwidth_gb_s", "Link between GPUs", { unit: "GB/s", steps: roundSteps(10, 2000), when: () => gpusOfReplica() !== 1 }),
  number("gpu.link.between_nodes_gb_s", "Link between hosts", { unit: "GB/s", steps: roundSteps(1, 400), when: () => gpusOfReplica() > 8 }),
];

const target = (name, label) => number(`targets.${name}`, label, { unit: "ms", default: "none", isSwept: false });
export const TARGETS = [
  target("p99_ttft_ms", "First token, p99"),
  target("p99_tpot_ms", "Each later token, p99"),
  target("mean_e2el_ms", "Whole request, mean"),
];

const PRICE = number("price", "Price of a GPU", {
  unit: () => `${currency()}/h`,
  default: "none",
  isSwept: false,
  read: () => priceOf(state.setup.gpu).price_per_hour,
  write: (price) => setPrice(state.setup.gpu, price),
  help: () => priceOf(state.setup.gpu).example && "An example. Give your own",
});

export const SECTIONS = [
  { title: "Server", fields: [...SERVER, PRICE], isOpen: true },
  { title: "Traffic", fields: TRAFFIC, isOpen: true },
  { title: "How to read the trace", fields: READING },
  { title: "Latency targets", fields: TARGETS },
  { title: "Engine settings", fields: ENGINE },
  { title: "Scheduling and parallelism", fields: SCHEDULING },
  { title: "More about the traffic", fields: MORE_TRAFFIC },
  { title: "What if the GPU differed", fields: WHAT_IF },
];

export const FIELDS = SECTIONS.flatMap((section) => section.fields);
export const fieldOf = (key) => FIELDS.find((field) => field.key === key);
export const labelOf = (key) => fieldOf(key)?.label;

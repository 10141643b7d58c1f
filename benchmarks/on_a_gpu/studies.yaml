# Each study that uses torch, at a size that takes about a minute. These replace keys of its shipped scenario.
# A value such as $llama is a model with random weights, or a text, which stand_ins.py makes.
ace:
  grid: {evaluations: 512, batch: 16, hidden: [32]}
  bits: {evaluations: 256, batch: 16, hidden: [32], length: 16, exact_states: 99}
  knapsack: {evaluations: 256, batch: 16, hidden: [32], items: 9, exact_states: 0}
aes:
  task: {steps: 100, episode_steps: 10}
  drifts: [abrupt]
  evaluation: {checkpoints: 2, episodes: 2}
  learner.copies: 4
  learner.options.learning_starts: 32
  learner.temperatures: [1, 3]
  learner.kappas: [0.4]
antic:
  binary: {size: 32, frames: 4}
  parts: [codecs]
  codec: {first_steps: 60, steps: 20}
  bounds: [0.01, 0.1, 10]
detailmaster:
  detector: $owlvit
  judge: $smolvlm
  validation: {scenes: 2, compared_scenes: 1}
  construction: {max_tokens: 4}
eco-moe:
  task.steps: 20
  search: {generations: 2, population: 4, elites: 1, rounds: 1, trials: 1}
  training: {width: 16, updates: 4, batch: 16}
  fixed_bodies: {sets: 1, bodies: 4, rounds: 2}
  flat: [mixture, single]
  rough: [no-routing]
etf-lora:
  model: $llama
  steps: 6
  held_out: 4
  capture_draws: 4
fatigue-index:
  model: $llama
  prompts: 6
  new_tokens: 16
  calibration_windows: 6
  formats: [mixfp4, nvfp4]
  context: {filler_tokens: [8, 32], prompts: 3, new_tokens: 8}
  overhead: {batch_sizes: [1, 8], rounds: 9, prompt_tokens: 16, decode_steps: 4}
ksos-conformal:
  length_scales: [1]
  penalties: [0.01]
  folds: 2
  rank: 8
  trees: 8
  splits: 2
  benchmark.noises: [skewed]
  benchmark.tables: []
  benchmark.train_rows: 60
  benchmark.held_out_rows: 200
  benchmark.large_rows: 100
mixfp4:
  model: $llama
  text: $text
  parts: [perplexity]
  window_tokens: 64
  serving: null
mmfld:
  simplex: {particles: 2000, baseline_particles: 200, steps: 40}
  rate: {particles: 2000, steps: 20, step_size: 0.2}
  scaling: {particles: [4, 64], step_sizes: [0.5, 1], time: 4}
  comparison.particles: 200
  comparison.matrices: 20
  comparison.steps: 20
  comparison.step_sizes: [0.1]
  comparison.barriers: [0.05]
  network: {rows: 40, neurons: 16, steps: 20, step_sizes: [0.3, 3]}
moe-top-k:
  ks: [4, 8]
  crossover: {link_gb_s: [16], passes: [1]}
  training: {ks: [1, 2, 4], experts: 4, steps: 20, seeds: 2, rates: [2]}
pearl:
  model: $llama
  parts: [refills, leaks]
  asked: 1
  shards: 4
  max_tokens: 6
  refill_tokens: 2
  draws: 1
  public_facts: 1
pvi:
  parts: [gaussian, golf, simulator]
  gaussian.steps: 30
  gaussian.rows: 100
  golf.steps: 10
  golf.folds: 2
  simulator.steps: 10
  simulator.rows: 50
tft-dsg:
  text_encoder: $bert
  network: {width: 16, heads: 2, layers: 2, points: 16}
  training: {shared_steps: 5, steps: 10, batch_size: 8, pretraining_steps: 10}
  generated: {train: 2, test: 1, points: 2000, sentences: 8}
  relations: {train: 200, test: 200, steps: 10}
triforces:
  architecture.width: 16
  architecture.cutoff: 3.2
  training.steps: 5
  training.batch: 4
  pretraining.steps: 5
  pretraining.batch: 4
  parts: [curves, probes]
  arms: [matched, both, pretrained]
  generated: {elements: 3, train: 8, test: 4, transfer: 2, probed: 20}
  sizes: [8]
trm:
  model: $llama
  bounds.pairs: 100
  mismatch.responses: 3
  mismatch.new_tokens: 8
  training.steps: 2
  training.rollouts: [mixfp4]
  training.arms: [uncorrected, ppo, trm-max]

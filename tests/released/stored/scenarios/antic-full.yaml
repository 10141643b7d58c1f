study: antic
seed: 0
repeats: 3
flow: {size: 2048, viscosity: 0.001, spin_up: 0, frames: 1000}
codec:
  frequencies: 64
  frequency_scale: 7
  width: 256
  layers: 6
  precision: float32
  batch: 10000
  first_steps: 8400
  steps: 4200
  learning_rate: 0.001
  low_rank_learning_rate: 0.01
arms:
  - full
  - {update: low-rank, rank: 32}
  - {update: adapter, rank: 32}
  - {update: low-rank, rank: 32, selector: uniform}
bounds: [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1]
uniform: {every: 3}
warm: {learning_rates: [0.0003, 0.001, 0.003, 0.01]}
selectors: {frames: 1000, burst_size: 256}

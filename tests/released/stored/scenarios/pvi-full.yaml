study: pvi
seed: 0
repeats: 5   # Each fifth of a table is tested once.
parts: [regressions, gaussian, control, bias, golf, slopes, simulator]
regressions:
  family: full-rank
  weights: [0.001, 0.01, 0.1, 1, 10]
  steps: 2000
  batch_size: 4096
gaussian: {steps: 2000, batch_size: 2000}
control: {sizes: [20, 200, 2000, 20000], data_sets: 10, draws: 1000, steps: 2000, batch_size: 20000}
bias: {draws: [1, 2, 5, 10, 100, 1000], steps: 4000}
golf: {folds: 19, steps: 2000, draws: 1000}
slopes: {sizes: [250, 1000, 4000, 16000, 64000], controls: 60, trials: 20, steps: 1000, batch_size: 1000}
simulator: {rows: 50000, steps: 4000, draws: 1000, batch_size: 1024}

# antic near the paper's scale in 3D: snapshots of 0.5 GiB (its own are 0.7), six layers of 256 and rank 16.
# It is sized for one GPU. Each worker needs about 20 GB of memory, and 34 GB in the temporary folder.
study: antic
seed: 0
repeats: 4
binary: {size: 512, frames: 64, other_sizes: [128, 256]}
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
  - {update: low-rank, rank: 16, selector: all}
  - {update: low-rank, rank: 16, selector: all, tolerance: 0.01}
bounds: [0.001, 0.01]

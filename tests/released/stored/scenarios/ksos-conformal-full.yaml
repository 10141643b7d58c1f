study: ksos-conformal
seed: 0
repeats: 20
alpha: 0.1
length_scales: [0.125, 0.25, 0.5, 1, 2, 4, 8, 16]
penalties: [0.001, 0.01, 0.1, 1, 10, 100, 1000]
rank: 50
trees: 500
benchmark:
  train_rows: 1000
  held_out_rows: 10000
  large_rows: 10000

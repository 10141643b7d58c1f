# ksos-conformal at the paper's 1,000 training rows, with a finer grid and a higher rank.
# For your own: --set data=FILE --set target=COLUMN --set benchmark=null
study: ksos-conformal
seed: 0
repeats: 20
alpha: 0.1
length_scales: [0.125, 0.25, 0.5, 1, 2, 4, 8, 16]
penalties: [0.001, 0.01, 0.1, 1, 10, 100, 1000]
width_weights: [10, 100, 1000, 10000]
rivals: [untuned, hsic, constant, asymmetric-constant, forest, gp, heteroscedastic-gp]
rank: 50
trees: 500
benchmark:
  train_rows: 1000
  held_out_rows: 10000
  large_rows: 10000

study: ksos-conformal
seed: 0
repeats: 6
alpha: 0.1   # 90% intervals

study: antic
seed: 0
repeats: 4

study: admission
seed: 0
repeats: 20
linear: {}

study: ace
seed: 0
repeats: 4

study: pvi
seed: 0
repeats: 3

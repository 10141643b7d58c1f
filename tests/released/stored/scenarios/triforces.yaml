study: triforces
seed: 0
repeats: 3

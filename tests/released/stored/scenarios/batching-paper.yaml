study: batching-paper
seed: 0
repeats: 3

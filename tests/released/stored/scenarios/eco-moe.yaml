study: eco-moe
seed: 0
repeats: 5

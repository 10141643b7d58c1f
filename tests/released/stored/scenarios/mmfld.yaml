study: mmfld
seed: 0
repeats: 3

study: ifci
seed: 0
repeats: 100   # trials at each bidirected density

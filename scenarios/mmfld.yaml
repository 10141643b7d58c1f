# Mirror mean-field Langevin dynamics against exact solutions, on the simplex, ball, box and spectraplex, and
# a network whose neurons lie in a ball. `hwbed show mmfld` lists the sizes. Either of these runs yours alone:
#   --set own.functional=mine.py:name --set own.domain=simplex --set own.dimension=5
#   --set network.data=mine.csv --set network.label=COLUMN
study: mmfld
seed: 0
repeats: 3

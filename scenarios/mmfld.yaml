# Mirror mean-field Langevin dynamics against projection, where the exact law is known: on the simplex, ball, box
# and spectraplex. `hwbed show mmfld` lists the sizes, and four more experiments. Either of these runs yours alone:
#   --set own.functional=mine.py:name --set own.domain=simplex --set own.dimension=5
#   --set network.data=mine.csv --set network.label=COLUMN
study: mmfld
seed: 0
repeats: 5

# Predictive variational inference against ordinary VI: regressions in which a slope varies more or less between
# rows, and a Gaussian model that is too narrow. `hwbed show pvi` has their sizes, and five more experiments.
# For your own table instead: --set data=FILE --set target=COLUMN, and for your own model --set model=FILE.py:NAME
study: pvi
seed: 0
repeats: 10

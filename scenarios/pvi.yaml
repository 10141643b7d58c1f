# Predictive variational inference against ordinary VI: a misspecified Gaussian and its control, the bias of
# few draws, golf putts, a varying slope, and a simulator with no likelihood. `hwbed show pvi` has their sizes.
# For your own table instead: --set data=FILE --set target=COLUMN, and for your own model --set model=FILE.py:NAME
study: pvi
seed: 0
repeats: 3

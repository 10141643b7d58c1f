# Conformal intervals from kernel sum-of-squares bands, against constant bands, a quantile forest and Gaussian
# processes, on skewed noise, symmetric noise and sklearn:diabetes.
# For your own: --set data=FILE --set target=COLUMN --set regressor=mine.py:model
study: ksos-conformal
seed: 0
repeats: 6
alpha: 0.1   # 90% intervals

# Conformal intervals from kernel sum-of-squares bands, against their symmetric form, a constant band, a quantile
# forest and a Gaussian process, on skewed noise, symmetric noise and sklearn:diabetes.
# For your own: --set data=FILE --set target=COLUMN --set regressor=mine.py:model
study: ksos-conformal
seed: 0
repeats: 20
alpha: 0.1   # 90% intervals

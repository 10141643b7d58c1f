# ANTIC's neural compression of forced Kolmogorov flow, beside SZ3, ZFP and evenly spaced frames.
# `hwbed show antic` lists the sizes. For your own npy or HDF5 file:
#   --set data=mine.npy --set repeats=1
#   --set data.file=mine.h5 --set data.dataset=vorticity --set "arms=[full, low-rank]"
study: antic
seed: 0
repeats: 4

# ANTIC's neural compression of a 3D field, the waves of two orbiting masses, beside SZ3 and ZFP.
# `hwbed show antic` lists the sizes. For the 2D flow, and for your own npy or HDF5 file:
#   --set flow.size=128 --set "parts=[codecs]"
#   --set data=mine.npy --set "arms=[{selector: all, max_error: 0.01}]"
#   --set data.file=mine.h5 --set data.dataset=vorticity --set "arms=[full, low-rank]"
study: antic
seed: 0
repeats: 4

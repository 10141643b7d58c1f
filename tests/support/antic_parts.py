"""Small fields and files for ANTIC's tests."""

import h5py
import numpy as np

from hwbed.methods import antic

TINY = {"frequencies": 4, "width": 4, "layers": 2, "first_steps": 2, "steps": 2, "optimizer": "adamw"}


def wave(time, shape=(10, 14)):
    axes = np.meshgrid(*(np.arange(n) * 2 * np.pi / n for n in shape), indexing="ij")
    return np.sin(axes[-1] - time) + 0.5 * np.cos(axes[0] + time)


def written(path, snapshots, codec=TINY, selector=None, **options):
    options = {"tolerance": None, "warn_above": None, "device": "cpu"} | options
    with antic.Compressor(path, antic.Codec(**codec), selector or antic.Uniform(), **options) as compressor:
        for snapshot in snapshots:
            compressor.add(snapshot)
    return antic.Reader(path, device="cpu")


def hdf5(path, attributes=(), **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, compression="gzip").attrs.update(attributes)
    return path

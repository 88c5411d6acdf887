"""CIFAR-shaped files of random images."""

import numpy as np


def cifar_arrays(classes, each=2, seed=0):
    generator, arrays = np.random.default_rng([seed, classes]), {}
    for split, copies in (("train", each), ("test", 1)):
        labels = generator.permutation(np.arange(classes).repeat(copies))
        arrays[f"x_{split}"] = generator.integers(256, size=(len(labels), 32, 32, 3), dtype="u1")
        arrays[f"y_{split}"] = labels
    return arrays


def write_cifar(folder, each=2):
    """Two sound `.npz` files. Returns their arrays."""
    folder.mkdir(parents=True, exist_ok=True)
    ten, hundred = cifar_arrays(10, each), cifar_arrays(100, each)
    np.savez(folder / "cifar10-few.npz", **ten)
    np.savez(folder / "cifar100.npz", **hundred)
    return ten, hundred

"""Generated scans of unequal sizes, each with a few faint, winding tubes in noise."""

from pathlib import Path

import h5py
import numpy as np

from trainkit.recipes.generated import once


def generate(samples: int = 24) -> Path:
    def write(folder: Path) -> None:
        generator = np.random.default_rng(0)
        for index in range(samples):
            shape = generator.integers(28, 45, 3).tolist()
            grid, mask = np.moveaxis(np.indices(shape), 0, -1), np.zeros(shape, bool)
            for _ in range(3):
                start, bend, stop = generator.random((3, 3)) * shape
                for along in np.linspace(0, 1, 24):
                    centre = (1 - along) ** 2 * start + 2 * along * (1 - along) * bend + along**2 * stop
                    mask |= np.square(grid - centre).sum(-1) < 9
            with h5py.File(folder / f"{index:03d}.h5", "w") as file:
                file["scan"] = (mask + 0.6 * generator.normal(size=shape)).astype(np.float32)
                file["mask"] = mask.astype(np.uint8)

    return once(f"segmentation-{samples}", f"{samples} made-up scans with tubes in them", write)

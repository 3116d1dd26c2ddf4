"""Generated cubes, each with one noisy ball in it."""

from pathlib import Path

import h5py
import numpy as np

from trainkit.recipes.generated import once


def generate(samples: int = 240, side: int = 24, classes: int | None = None) -> Path:
    """The label is the ball's size from 0 to 1, or which of `classes` equal ranges that is in."""

    def write(folder: Path) -> None:
        generator = np.random.default_rng(0)
        grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 3), axis=-1)
        for index in range(samples):
            size, centre = generator.random(), generator.uniform(-0.3, 0.3, 3)
            ball = np.linalg.norm(grid - centre, axis=-1) < 0.2 + 0.5 * size
            with h5py.File(folder / f"{index:05d}.h5", "w") as file:
                file["dataset"] = ball + 0.3 * generator.normal(size=ball.shape)
                file["label"] = int(size * classes) if classes else size

    return once(f"volumes-{samples}-{side}-{classes or 'size'}", f"{samples} made-up cubes with a ball in each", write)

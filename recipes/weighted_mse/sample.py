"""A generated table with two noisy, non-linear targets."""

from pathlib import Path

import numpy as np

from trainkit.recipes.generated import once


def generate(samples: int = 4000) -> Path:
    def write(folder: Path) -> None:
        generator = np.random.default_rng(0)
        x = generator.normal(size=(samples, 6))
        y = np.stack([np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2], np.abs(x[:, 3]) - x[:, 4]], axis=1)
        table = np.hstack([10 * x + 50, y + 0.1 * generator.normal(size=y.shape)])
        np.savetxt(folder / "table.csv", table, "%.5f", ",", header="x0,x1,x2,x3,x4,x5,y0,y1", comments="")

    return once(f"regression-{samples}", f"{samples:,} made-up rows with noise of 0.1", write)

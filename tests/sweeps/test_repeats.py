import json
from pathlib import Path

import numpy as np
import pytest

from trainkit.sweeps.table import report


@pytest.mark.parametrize("fold", ["data.val.fold={}", "data.val={{folds:3,fold:{},by:file}}"])
def test_the_table_gives_the_mean_and_spread_over_folds_and_seeds(fold):
    values = np.random.default_rng(0).random((2, 3, 2))
    values[1, 0, 0] = 5  # the best trial, of the setting that is worse on average
    values[0] += 1
    for number, (rate, part, seed) in enumerate(np.ndindex(values.shape)):
        trial = dict.fromkeys(("error", "samples_per_second", "peak_bytes"))
        trial |= {"number": number, "metric": "val/dice", "mode": "max", "value": values[rate, part, seed]}
        trial["overrides"] = ["recipe=a", f"optimizer.lr={rate}", fold.format(part), f"seed={seed}"]
        Path(f"sweep/{number}/tensorboard").mkdir(parents=True)
        Path(f"sweep/{number}/trial.json").write_text(json.dumps(trial))
    best = report(Path("sweep"))[0]
    assert best["repeats"] == pytest.approx({"mean": values[1].mean(), "std": values[1].std(ddof=1), "count": 6})
    for line, rate in zip(Path("sweep/sweep.txt").read_text().splitlines()[-2:], (0, 1), strict=True):
        mean, std = f"{values[rate].mean():.4g}", f"{values[rate].std(ddof=1):.4g}"
        assert line.split()[-4:] == [f"optimizer.lr={rate}", mean, std, "6"]

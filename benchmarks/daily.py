"""A recommender that is extended daily while a tenth of its ids turn over, beside one that keeps every id.

A server gets one whole export and then only each day's changes. The arguments are the days, and the users of a day.
"""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from common import in_new_process, quietly, report, scratch
from safetensors.torch import load_file

from trainkit.recipes.recsys.model import Tower

FIELDS, WIDTH, PATIENCE = ("user", "item"), 32, 7
RECIPE = (
    *("recipe=recsys", "data.fields={user:{category:true},item:{category:true},label:label}", f"model.dim={WIDTH}"),
    *("trainer.epochs=1", "data.batch_size=2048", "tables.lr=0.05", "data.cache=false"),
)
EVICTING = [f"data.fields.{name}.evict_after={PATIENCE}" for name in FIELDS]


def write_days(days: int, users: int) -> None:
    """Each id has a bias and a taste, and some are far more active than others. Validation is on the day after."""
    generator, active = np.random.default_rng(0), {"user": np.arange(users), "item": np.arange(users // 4)}
    traits = {name: generator.normal(size=(len(ids) * (days + 11) // 10, 3)) for name, ids in active.items()}
    for day in range(days + 1):
        drawn = {}
        for name, ids in active.items():
            leaving = generator.choice(len(ids), len(ids) // 10 * (day > 0), replace=False)
            ids[leaving] = ids.max() + 1 + np.arange(len(leaving))
            activity = np.exp(traits[name][ids, 2])
            drawn[name] = generator.choice(ids, 5 * users, p=activity / activity.sum())
        user, item = (traits[name][drawn[name]] for name in FIELDS)
        label = generator.logistic(size=len(user)) < user[:, 0] + item[:, 0] + user[:, 1] * item[:, 1]
        table = pa.table(drawn | {"label": label.astype(np.float32)})
        pq.write_table(table, f"{day}.parquet")
        pq.write_table(table[: 2 * users], f"{day}-morning.parquet")


def words_for(name: str, day: int) -> list[str]:
    words = [*RECIPE, *EVICTING * (name == "evicting"), f"data.train={day}.parquet"]
    return [*words, f"data.val={day + 1}-morning.parquet", *[f"checkpoint.extend={name}/{day - 1}"] * (day > 0)]


def trained(name: str, days: int) -> Iterator[dict[str, float]]:
    """Each day's figures. Only the last two runs stay on the disk."""
    for day in range(days):
        shutil.rmtree(f"{name}/{day - 2}", ignore_errors=True)
        start = time.perf_counter()
        summary = quietly(*words_for(name, day), f"hydra.run.dir={name}/{day}")
        taken, checkpoints = time.perf_counter() - start, Path(summary["folder"], "checkpoints")
        tables = json.loads((checkpoints / "last/manifest.json").read_text())["tables"].values()
        figures = {
            "rows": sum(table["shape"][0] for table in tables),
            "MB on disk": sum(path.stat().st_size for path in checkpoints.rglob("*") if path.is_file()) / 1e6,
            "seconds": taken,
            "auc": summary["metrics"]["val/auc"],
        }
        if day + 1 in (days // 2, days):  # a process of its own has no memory left over from other days
            alone = in_new_process(*words_for(name, day), folder=f"alone/{name}/{day}")
            figures["MB of memory"] = alone["peak_bytes"]["cpu"] / 1e6
        yield figures


class Server:
    """Holds each id's vector, and the tower. It knows nothing of rows."""

    def __init__(self, run: str) -> None:
        quietly(f"from_run={run}", "command=export", "output=whole.safetensors")
        weights = load_file("whole.safetensors")
        ids = json.loads(Path("whole.vocabularies.json").read_text())["vocabularies"]
        self.vectors = {
            name: dict(zip([*ids[name], None], weights.pop(f"embeddings.{name}.weight").numpy(), strict=True))
            for name in FIELDS
        }
        self.dense, self.received = weights, Path("whole.safetensors").stat().st_size

    def update(self, run: str, since: str) -> None:
        shutil.rmtree("changes", ignore_errors=True)
        quietly(f"from_run={run}", "command=export", f"export.since={since}", "output=changes")
        for name, vectors in self.vectors.items():
            changes = pq.read_table(f"changes/embeddings.{name}.parquet")
            for key, vector in zip(changes["id"].to_pylist(), changes["vector"].to_numpy(), strict=True):
                if vector is None:
                    del vectors[key]
                else:
                    vectors[key] = vector.copy()
        self.dense = {name: each.clone() for name, each in load_file("changes/model.safetensors").items()}
        self.received = sum(path.stat().st_size for path in Path("changes").iterdir())

    def scores(self, path: str) -> np.ndarray:
        requests, tower = pq.read_table(path).to_pydict(), Tower(len(FIELDS), WIDTH, 0, [64])
        tower.load_state_dict({name.removeprefix("tower."): each for name, each in self.dense.items()})
        found = [[known.get(str(key), known[None]) for key in requests[name]] for name, known in self.vectors.items()]
        return tower(torch.from_numpy(np.stack(found, axis=1)), []).detach().numpy()


def compare(days: int) -> None:
    evicting = []
    for day, figures in enumerate(trained("evicting", days)):
        evicting.append(figures)
        if day == 0:
            server = Server("evicting/0")
        else:
            server.update(f"evicting/{day}", f"evicting/{day - 1}")
    keeping = list(trained("keeping", days))

    def level(run: list[dict[str, float]], key: str, day: int) -> float:
        return statistics.median(each[key] for each in run[max(0, day - 5) : day] if key in each)

    for key in ("rows", "MB of memory", "MB on disk", "seconds"):
        (middle, end), kept = (level(evicting, key, day) for day in (days // 2, days)), level(keeping, key, days)
        detail = f"{middle:.6g} and {end:.6g}; {kept:.6g} at the end when all ids are kept"
        report(f"daily/{key}, day {days} over day {days // 2}", end / middle, "about 1", detail)
    lost = [theirs["auc"] - ours["auc"] for ours, theirs in zip(evicting, keeping, strict=True)][days // 2 :]
    report("daily/AUC lost by evicting, second half", lost, "<= 0.002", f"of {level(keeping, 'auc', days):.4f}")

    last, requests = f"from_run=evicting/{days - 1}", f"{days}-morning.parquet"
    quietly(last, "command=predict", f"data.test={requests}", "output=scores.parquet")
    gap = np.abs(server.scores(requests) - pq.read_table("scores.parquet")["output"].to_numpy()).max()
    report("daily/largest difference between the server and predict", float(gap), "< 1e-5")
    whole = Server(f"evicting/{days - 1}")
    np.testing.assert_equal(server.vectors, whole.vectors)
    report("daily/bytes of the last changes over a whole export's", server.received / whole.received)


if __name__ == "__main__":
    count, users = map(int, [*sys.argv[1:], *(60, 10_000)[len(sys.argv) - 1 :]])
    with scratch():
        write_days(count, users)
        compare(count)

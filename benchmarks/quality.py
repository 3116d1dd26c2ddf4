"""The recipes on public data: `quality.py DATA [name ...]`. docs/benchmarks.md says what the folder DATA holds."""

import collections
import gzip
import json
import random
import re
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from common import HERE, in_new_process, quietly, report, scratch


def gpt2(data: Path) -> None:
    with open(data / "wikitext-2-raw/wiki.test.raw", encoding="utf-8") as file:
        Path("test.txt").write_text("\n\n".join(line if line.strip() else "" for line in file), "utf-8")
    words = (
        "recipe=svd_lm",
        "model.name=openai-community/gpt2",
        "transforms=[]",
        "data.reader.window=1024",
        "data.batch_size=1",
    )
    score = quietly(*words, "command=evaluate", "data.val=test.txt")["metrics"]["val/perplexity"]
    report("quality/gpt2 perplexity on WikiText-2", score, "29.94 within 1%")


def svd(data: Path) -> None:
    runs = {
        "whole": ("command=evaluate", "transforms=[]"),
        "ratio 1.0": ("command=evaluate", "transforms.0.ratio=1"),
        "ratio 0.5": ("command=evaluate",),
        "ratio 0.5, tuned": (),
    }
    for name, words in runs.items():
        report(f"quality/distilgpt2 perplexity, {name}", quietly("recipe=svd_lm", *words)["metrics"]["val/perplexity"])


def defaults(_: Path) -> None:
    report("quality/recsys AUC", quietly("recipe=recsys")["best"]["value"], ">= 0.78")
    report("quality/recsys AUC, untrained tables", quietly("recipe=recsys", "tables.lr=0")["best"]["value"], "< 0.75")
    for recipe, bound in {"weighted_mse": 0.05, "volumes": 0.02, "volumes_classes": 0.4}.items():
        report(f"quality/{recipe} loss", quietly(f"recipe={recipe}")["metrics"]["val/loss"], f"< {bound}")


def turbine(data: Path) -> None:
    words = (
        "data.fields.x.key=[AT,AP,AH,AFDP,GTEP,TIT,TAT,TEY,CDP]",
        "data.fields.y.key=[CO,NOX]",
        "model.weights=[1,0.05]",
    )
    split = "simulate.devices=2", "placement={default:cuda:1,body:cuda:0,body.0:cpu}"
    metrics = quietly("recipe=weighted_mse", f"data.train={data}/gas-turbine/gt_2015.csv", *words, *split)["metrics"]
    report("quality/gas turbine RMSE, CO", metrics["val/rmse/0"], "< 1.28")
    report("quality/gas turbine RMSE, NOx", metrics["val/rmse/1"], "< 7.0")


def vessels(data: Path) -> None:
    arrays = np.load(data / "vesselmnist3d/vesselmnist3d.npz")
    for split in ("train", "val", "test"):
        Path(split).mkdir()
        for index, (cube, label) in enumerate(zip(arrays[f"{split}_images"], arrays[f"{split}_labels"], strict=True)):
            with h5py.File(f"{split}/{index}.h5", "w") as file:
                file.update(dataset=cube / 255, label=label[0])
    words, scores = ("recipe=volumes_classes", "data.train=train", "data.val=val", "data.test=test"), []
    for seed in range(3):
        best = quietly(*words, f"seed={seed}", "trainer.epochs=12")["best"]["checkpoint"]
        scores.append(quietly(*words, "command=evaluate", f"checkpoint.load={best}")["metrics"]["test/auc"])
    report("quality/VesselMNIST3D test AUC", scores, ">= 0.82")


def documents(data: Path) -> None:
    with gzip.open(data / "onestopenglish/onestopenglish.jsonl.gz", "rt") as file:
        lines = {line: json.loads(line)["article"] for line in file}
    articles = sorted(set(lines.values()))
    held_out = random.Random(0).sample(articles, len(articles) // 5)
    for split in ("train", "val"):
        Path(f"{split}.jsonl").write_text(
            "".join(line for line, article in lines.items() if (article in held_out) == (split == "val"))
        )
    metrics = quietly("recipe=doc_classifier", "data.train=train.jsonl", "data.val=val.jsonl")["metrics"]
    report("quality/OneStopEnglish accuracy after the last epoch", metrics["val/accuracy"], ">= 0.70")


def segmentation(data: Path) -> None:
    shapes, generator = np.load(data / "vesselmnist3d/vesselmnist3d_64.npz")["test_images"], np.random.default_rng(0)
    held_out = {}
    for index, shape in enumerate(shapes[:80]):
        mask = shape[tuple(slice(low, 64 - high) for low, high in generator.integers(13, size=(3, 2)))] > 127
        scan, split = (mask + generator.normal(0, 0.6, mask.shape)).astype("f4"), "train" if index < 60 else "test"
        Path(split).mkdir(exist_ok=True)
        with h5py.File(f"{split}/{index}.h5", "w") as file:
            file.update(scan=scan, mask=mask.astype("u1"))
        held_out |= {str(index): (scan, mask)} if split == "test" else {}
    run = quietly("recipe=segmentation", "data.train=train")
    quietly(f"from_run={run['folder']}", "command=predict", "data.test=test", "output=masks.h5")
    scans, masks = (np.concatenate([each.ravel() for each in part]) for part in zip(*held_out.values(), strict=True))
    with h5py.File("masks.h5") as file:
        found = np.concatenate([file["output"][name][()].argmax(0).ravel() for name in held_out])

    def dice(guess: np.ndarray) -> float:
        return float(2 * (guess & masks).sum() / (guess.sum() + masks.sum()))

    best = max(dice(scans > threshold) for threshold in np.linspace(0, 3, 61))
    report("quality/VesselMNIST3D Dice of stitched masks", dice(found == 1), f"> {best:.3f}, the best threshold's")


def forecast(data: Path) -> None:
    """The example in docs/scientific.md."""
    page = (HERE.parent / "docs/scientific.md").read_text()
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/forecast.yaml").write_text(re.findall(r"(?s)(# conf/recipe/forecast.yaml.*?)```", page)[0])
    words = "--config-dir=conf", "recipe=forecast", f"data.train={data}/gas-turbine/gt_2015.csv"
    errors = [quietly(*words, f"seed={seed}")["metrics"]["val/rmse"] for seed in range(3)]
    values = np.genfromtxt(data / "gas-turbine/gt_2015.csv", delimiter=",", names=True)["AT"]
    cut = len(values) - round(len(values) / 5)
    windows = np.lib.stride_tricks.sliding_window_view(values[cut:] / values[:cut].std(), 54)
    repeated = np.sqrt(np.mean((windows[:, 48:] - windows[:, 47:48]) ** 2))
    report("quality/forecast RMSE, in deviations", errors, f"< {repeated:.3f}, that of repeating the last value")


def days(data: Path) -> None:
    """The ratings in time order: six tenths are the first day, and the rest the second, whose end is held out."""
    ratings = np.genfromtxt(HERE.parent / "recipes/retrieval/movietweetings/ratings.dat.gz", int, delimiter="::")
    ratings = ratings[ratings[:, 3].argsort(kind="stable")]
    for name, rows in zip(("first", "second"), np.split(ratings, [len(ratings) * 6 // 10]), strict=True):
        np.savetxt(f"{name}.csv", np.c_[rows[:, :2], rows[:, 2] >= 8], "%d", ",", header="user,item,label", comments="")
    words = (
        "recipe=recsys",
        "data.fields={user:{category:true},item:{category:true},label:label}",
        "data.val={last:0.1}",
    )
    scores = collections.defaultdict(list)
    for seed in range(3):
        first = quietly(*words, f"seed={seed}", "data.train=first.csv")["folder"]
        for start in ("extend", "weights", "fresh"):
            given = [f"checkpoint.{start}={first}"] * (start != "fresh")
            scores[start].append(quietly(*words, f"seed={seed}", "data.train=second.csv", *given)["metrics"]["val/auc"])
    for start, found in scores.items():
        report(f"quality/second day's AUC, {start}", found)


def retrieval(data: Path) -> None:
    for name, words in {"one process": (), "two": ("parallel.mode=ddp", "parallel.processes=2")}.items():
        start = time.perf_counter()
        metrics = in_new_process("recipe=retrieval", *words, folder=name.split()[0])["metrics"]
        detail = f"NDCG {metrics['val/ndcg']:.4f}, in {time.perf_counter() - start:.0f} s"
        report(f"quality/retrieval recall at 10, {name}", metrics["val/recall"], ">= 0.14", detail)


def lora(data: Path) -> None:
    before, run = quietly("recipe=lora", "command=evaluate"), quietly("recipe=lora")
    size = sum(path.stat().st_size for path in Path(run["folder"], "checkpoints/last").iterdir())
    report("quality/LoRA perplexity", run["metrics"]["val/perplexity"], f"< {before['metrics']['val/perplexity']:.2f}")
    report("quality/MB in a LoRA checkpoint", size / 1e6, "< 30")


def plans(data: Path) -> None:
    for recipe in ("recsys", "weighted_mse", "volumes", "svd_lm", "doc_classifier"):
        words = (
            f"recipe={recipe}",
            "simulate.devices=2",
            "trainer.epochs=1",
            f"trainer.max_steps={3 if recipe == 'svd_lm' else 50}",
        )
        planned, measured = (
            in_new_process(*words, f"command={name}", folder=recipe + name)["peak_bytes"] for name in ("plan", "train")
        )
        for device, peak in measured.items():
            # The host also holds a simulated device's bytes, which a real card would not cost it.
            expected = sum(planned.values()) if device == "cpu" else planned[device]
            report(f"plan/estimate over measured peak, {recipe}, {device}", expected / peak, "0.9 to 1.1")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    parts = defaults, turbine, forecast, days, retrieval, vessels, segmentation, documents, svd, lora, plans, gpt2
    for name in sys.argv[2:] or [each.__name__ for each in parts]:
        with scratch():
            globals()[name](folder)

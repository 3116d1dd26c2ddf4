"""Scores on patches are those of the whole samples that `predict` puts together."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import seeded
from reading import read, write
from support import DDP

import trainkit
from trainkit import TrainkitError

SHAPES = [(7, 13), (3, 5), (12, 6)]  # the second is smaller than a patch
DICE = "task.metrics.dice={_target_:trainkit.recipes.segmentation.model.Dice,classes:3}"
SCANS = "data.layout=files", "data.patch.size=[4,6]", "data.batch_size=5", "model=test_stitched_scores.conv"


def conv():
    return seeded(torch.nn.Conv2d, 1, 3, 3, padding=1)


def step(model, batch):
    output = model(batch["scan"])
    return {"loss": F.cross_entropy(output, batch["mask"]), "output": output, "target": batch["mask"]}


def scans():
    """Returns the loss and the Dice scores of the stitched predictions."""
    draw, masks = np.random.default_rng(0), []
    for index, shape in enumerate(SHAPES):
        masks.append(draw.integers(0, 3, shape))
        write(f"scans/{index}.h5", scan=draw.normal(size=(1, *shape)), mask=masks[-1])
    trainkit.run(*SCANS, "command=predict", "data.test=scans", "data.fields={scan:scan}", "output=out.h5")
    with h5py.File("out.h5") as file:
        logits = np.concatenate([each[()].reshape(3, -1) for each in file["output"].values()], 1)
    found, mask = logits.argmax(0), np.concatenate(masks, None)
    dice = [2 * ((found == n) & (mask == n)).sum() / ((found == n).sum() + (mask == n).sum()) for n in (1, 2)]
    loss = F.cross_entropy(torch.tensor(logits.T), torch.tensor(mask)).item()
    return {"val/loss": loss, "val/dice": np.mean(dice), "val/dice/1": dice[0], "val/dice/2": dice[1]}


def scores(*words):
    words = *SCANS, "command=evaluate", "data.val=scans", "data.fields={scan:scan,mask:mask}", DICE, *words
    return trainkit.run("task.target=mask", *words)["metrics"]


@pytest.mark.parametrize(
    "words", [(), ("trainer.micro_batches=2",), ("placement=sim:0",), ("task.loss=torch.nn.functional.cross_entropy",)]
)
def test_the_loss_and_the_dice_are_those_of_the_stitched_predictions(words):
    expected = scans()
    assert scores("task.loss=torch.nn.CrossEntropyLoss", *words) == pytest.approx(expected, rel=1e-5)


def test_processes_share_the_stitching(two_ranks):
    expected = scans()
    found = two_ranks(lambda: scores("task.loss=torch.nn.CrossEntropyLoss", *DDP))
    assert found == pytest.approx(expected, rel=1e-5)


def test_the_output_of_a_step_is_stitched_for_its_metrics():
    expected = scans()
    assert scores("task.step=test_stitched_scores.step")["val/dice"] == pytest.approx(expected["val/dice"])


def test_a_limit_on_batches_scores_whole_samples_or_is_refused():
    scans()
    loss = "task.loss=torch.nn.CrossEntropyLoss"
    with pytest.raises(TrainkitError, match=r"val_batches=2 would score nothing.* has 12\. Set it to at least 3"):
        scores(loss, "trainer.val_batches=2")  # 7 x 13 is 3 x 4 patches
    assert scores(loss, "trainer.val_batches=3") == pytest.approx(scores(loss, "data.val=[scans/0.h5,scans/1.h5]"))


def test_each_fold_predicts_the_samples_that_it_held_out():
    scans()
    predicted = []
    for fold in range(3):
        words = "data.train=scans", f"data.val={{folds:3,fold:{fold},by:file}}", "data.fields={scan:scan,mask:mask}"
        run = trainkit.run(*SCANS, *words, "task.target=mask", "task.loss=torch.nn.CrossEntropyLoss")
        trainkit.run(f"from_run={run['folder']}", "command=predict", "data.test=${data.val}", f"output={fold}.h5")
        with h5py.File(f"{fold}.h5") as file:
            ((name, logits),) = ((name, each[()]) for name, each in file["output"].items())
        with h5py.File(f"scans/{name}.h5") as file:
            loss = F.cross_entropy(torch.tensor(logits[None]), torch.tensor(file["mask"][()][None]))
        assert run["metrics"]["val/loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert f"data.val holds out 1 of 3 groups by file: {name}" in Path(run["folder"], "trainkit.log").read_text()
        predicted.append(name)
    assert sorted(predicted) == ["0", "1", "2"]


def test_a_sample_with_a_bad_voxel_is_left_out_whole():
    expected, scan = scans(), np.zeros((1, 9, 9))
    scan[0, 8, 8] = np.nan
    write("scans/0b.h5", scan=scan, mask=np.ones((9, 9), int))
    assert scores("task.loss=torch.nn.CrossEntropyLoss", "data.on_error=skip") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_a_share_of_the_patches_is_drawn_around_the_foreground(share):
    mask = np.zeros((1, 90, 100), np.uint8)
    mask[0, 0, 99] = mask[0, 50, 3] = 1
    patch = {"size": [6, 6], "per_sample": 200, "foreground": {"field": "mask", "share": share}}
    patches = read(write(mask=mask), layout="files", patch=patch)["mask"].flatten(1)
    assert patches.any(1).double().mean() == pytest.approx(share, abs=0.1 * (share < 1))
    assert len(patches.unique(dim=0)) > 4


def test_a_foreground_must_be_a_field_of_the_patch():
    with pytest.raises(TrainkitError, match=r"foreground\.field is masks.*mask"):
        read(write(mask=np.ones((4, 4))), layout="files", patch={"size": [2, 2], "foreground": {"field": "masks"}})

"""A checkpoint that holds only some rows of a table still gives all that were trained."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from models import CLICKS, TABLES, Clicks, seeded
from safetensors.torch import load_file, save_file
from stored import contents, manifest
from support import close, on_cpu, refusal, weights

import trainkit

RUN = *CLICKS, *TABLES, "model.rows=4000", "trainer.max_steps=3", "checkpoint.every=1", "hydra.run.dir=run"
LAST = Path("run/checkpoints/last")
WRITES = {
    "data": lambda weight: weight.data[3000].mul_(0.5),
    "numpy": lambda weight: weight.detach().numpy()[3000].fill(1),
    "signs": lambda weight: weight.data[3000].neg_(),
    "swap": lambda weight: weight.data[3000].copy_(weight.data[3000].flip(0)),
    "last bit": lambda weight: weight.data.view(torch.int32)[3000, 7].bitwise_xor_(1),
}


class Writes:
    def __init__(self, how):
        self.how = how

    def on_step(self, run):
        if run.step == 2:
            WRITES[self.how](run.model.users.weight)


@pytest.mark.parametrize("how", WRITES)
def test_a_row_that_no_batch_used_is_saved_however_it_was_changed(how):
    model = seeded(Clicks, 4000)
    trainkit.run(*RUN, f"callbacks.write={{_target_:test_increments.Writes,how:'{how}'}}", model=model)
    assert 3000 in load_file(LAST / "changes-0.safetensors")["users.weight/ids"]
    close(weights("run"), on_cpu(model), 0)


@pytest.mark.parametrize("processes", [2, 3])
def test_the_recsys_recipe_saved_every_two_steps_has_one_processs_weights(processes, ranks):
    words = "recipe=recsys", "checkpoint.every=2", "trainer.max_steps=4", "data.val=null", "data.batch_size=64"
    alone = trainkit.run(*words)
    shared = ranks[processes](lambda: trainkit.run(*words, "parallel.mode=ddp"))
    tables = manifest(f"{shared['folder']}/checkpoints/last")["tables"]
    assert next(iter(tables.values()))["changed"]
    close(weights(shared), weights(alone), 1e-4)


class Thaws:
    def on_step(self, run):
        run.model.users.requires_grad_(run.step >= 2)


def test_a_table_that_gets_its_optimizer_state_late_is_saved_with_it():
    trainkit.run(*RUN, "trainer.freeze=[users]", "callbacks.thaw=test_increments.Thaws")
    assert contents(LAST)["users.weight/sum"].any()


@pytest.mark.parametrize("spoil", [lambda ids: ids.flip(0), lambda ids: ids + 4000, lambda ids: ids * 0])
def test_ids_that_are_out_of_order_or_outside_their_file_are_refused(spoil):
    trainkit.run(*RUN)
    path, listed = LAST / "changes-0.safetensors", manifest(LAST)
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file(tensors | {"users.weight/ids": spoil(tensors["users.weight/ids"])}, path)
    listed["files"][path.name] = {"bytes": path.stat().st_size, "xxh3": [xxhash.xxh3_64_hexdigest(path.read_bytes())]}
    del listed["checksum"]
    listed["checksum"] = xxhash.xxh3_64_hexdigest(json.dumps(listed, sort_keys=True).encode())
    (LAST / "manifest.json").write_text(json.dumps(listed))
    assert "ids of users.weight" in refusal("checkpoint.load=run", "command=export", "output=m.safetensors")


def test_a_checkpoint_that_was_copied_alone_asks_for_its_run_folder():
    trainkit.run(*RUN)
    shutil.copytree(LAST, "elsewhere/model")
    assert "run folder" in refusal(*CLICKS, "model.rows=4000", "checkpoint.weights=elsewhere/model")

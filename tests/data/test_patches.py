"""Patches, stitching and samples of unequal shape, beside NumPy's slices."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import seeded
from reading import read, splits, steps, write
from support import DDP, close, refusal, weights
from torch import nn

import trainkit
from trainkit import TrainkitError

STORAGE = [{}, {"chunks": True, "compression": "lzf"}, {"compression": "gzip", "shuffle": True}, {}]
SHAPES = st.lists(st.tuples(st.integers(1, 40), st.integers(17, 40), st.integers(17, 40)), min_size=1, max_size=3)
SIZES = st.tuples(st.integers(1, 20), st.integers(8, 20), st.integers(8, 20))


def scans(shapes, storage=0):
    """Each voxel of `place` holds its own number, so a patch tells where it was cut."""
    shutil.rmtree("scans", ignore_errors=True)
    volumes = []
    for index, shape in enumerate(shapes):
        place = 1 + np.arange(np.prod(shape)).reshape(shape)
        volumes.append({"scan": np.random.default_rng(index).random((2, *shape), np.float32), "place": place})
        with h5py.File(write(f"scans/{index}.h5", label=index), "a") as file:
            for name, values in volumes[-1].items():
                chunks = {"chunks": tuple(np.minimum(values.shape, 17))} if storage > 1 else {}
                file.create_dataset(name, data=values, **STORAGE[storage] | chunks)
    return volumes


def box_of(sample, volumes, size):
    """Checks a patch against its volume, and returns where it lies."""
    volume = volumes[int(sample["label"])]
    corner = np.unravel_index(sample["place"][0, 0, 0] - 1, volume["place"].shape)
    box = tuple(slice(at, at + side) for at, side in zip(corner, size, strict=True))
    for name, values in volume.items():
        cut = values[(..., *box)]
        assert np.array_equal(cut.shape[-3:], np.minimum(size, volume["place"].shape))
        padding = [(0, missing) for missing in np.subtract(sample[name].shape, cut.shape)]
        assert np.array_equal(sample[name], np.pad(cut, padding))
    return int(sample["label"]), box


@pytest.mark.slow
@settings(max_examples=12)
@given(shapes=SHAPES, size=SIZES, storage=st.integers(0, 3), start=st.integers(0, 2))
def test_patches_are_slices_whatever_the_processes_or_the_start(shapes, size, storage, start):
    volumes, patch = scans(shapes, storage), {"size": list(size), "per_sample": 3, "fields": ["scan", "place"]}
    opened = splits("scans", layout="files", patch=patch, val="scans", batch_size=4, shuffle=True)

    def boxes(name, *args):
        return [[box_of(each, volumes, size) for each in step] for step in steps(opened.get(name), *args)]

    drawn = boxes("train")
    assert sorted(label for step in drawn for label, _ in step) == sorted(3 * list(range(len(shapes))))
    assert boxes("train", 2, start) == boxes("train", 3, start) == drawn[start:]
    assert boxes("train", 1, 0, 1) != drawn or all(np.prod(np.maximum(np.subtract(e, size), 0) + 1) < 9 for e in shapes)

    grid, covered = boxes("val"), [np.zeros(shape, bool) for shape in shapes]
    for label, box in (each for step in grid for each in step):
        covered[label][box] = True
    assert all(each.all() for each in covered) and boxes("val", 3, 0, 1) == grid


def test_images_in_rows_of_one_dataset():
    images = np.arange(5 * 3 * 20 * 30).reshape(5, 3, 20, 30)
    found = read(write(image=images, label=np.arange(5)), patch={"size": [4, 6], "per_sample": 2})
    for label, patch in zip(found["label"], found["image"], strict=True):
        _, _, row, column = np.unravel_index(int(patch[0, 0, 0]), images.shape)
        assert np.array_equal(patch, images[label, :, row : row + 4, column : column + 6])


@pytest.mark.parametrize("shape, chunk", [((150, 170), (48, 50)), ((2, 45, 50, 41), (1, 13, 14, 15))])
@pytest.mark.parametrize("is_in_order", [True, False])
def test_patches_that_span_many_chunks(shape, chunk, is_in_order):
    image = np.arange(np.prod(shape)).reshape(shape)
    with h5py.File("image.h5", "w") as file:
        dataset = file.create_dataset("image", shape, image.dtype, chunks=chunk)
        for box in list(dataset.iter_chunks())[:: 1 if is_in_order else -1]:
            dataset[box] = image[box]
            file.flush()
    size = [2 * side for side in chunk[-3:]]
    for patch in read("image.h5", layout="files", patch={"size": size, "per_sample": 20})["image"]:
        corner = np.unravel_index(int(patch.flatten()[0]), shape)
        assert np.array_equal(patch, image[tuple(map(slice, corner, np.add(corner, patch.shape)))])


def test_a_patch_reads_only_what_it_needs():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    for options in ({}, {"chunks": (16, 16, 16)}):
        path = write(scan=np.ones((200, 200, 200), "f4"), options=options)
        source = splits(path, layout="files", patch={"size": [16, 16, 16]}).get("train")
        source.peek(1)
        before = bytes_read()
        source.peek(1)
        assert bytes_read() - before < Path(path).stat().st_size / 20


def conv():
    return seeded(nn.Conv3d, 2, 1, 3, padding=1)


def stitched(scan, size):
    """The mean over windows that overlap by half, the last of which ends at the edge."""
    shape = scan.shape[1:]
    scan = np.pad(scan, [(0, 0), *((0, max(0, side - length)) for side, length in zip(size, shape, strict=True))])
    total, count = np.zeros((1, *scan.shape[1:])), np.zeros(scan.shape[1:])
    starts = [sorted({*range(0, n - s, max(1, s // 2)), n - s}) for n, s in zip(scan.shape[1:], size, strict=True)]
    model = conv()
    for corner in np.stack(np.meshgrid(*starts), -1).reshape(-1, 3):
        box = (..., *(slice(at, at + side) for at, side in zip(corner, size, strict=True)))
        total[box] += model(torch.from_numpy(scan[box])).detach().numpy()
        count[box] += 1
    return (total / count)[(..., *map(slice, shape))]


def check_stitching(shapes, size, run):
    volumes = scans(shapes)
    words = "command=predict", "model=test_patches.conv", "data.test=scans", "data.layout=files", "output=out.h5"
    run(*words, "data.fields={scan:scan}", f"data.patch.size={list(size)}", "data.batch_size=7")
    with h5py.File("out.h5") as file:
        assert list(file["output"]) == [str(index) for index in range(len(shapes))]
        for found, volume in zip(file["output"].values(), volumes, strict=True):
            np.testing.assert_allclose(found, stitched(volume["scan"], size), atol=1e-5)


@pytest.mark.slow
@settings(max_examples=8)
@given(shapes=SHAPES, size=SIZES)
def test_stitching_is_numpys(shapes, size):
    check_stitching(shapes, size, trainkit.run)


def test_stitching_over_two_and_three_processes(two_ranks):
    shapes, size = [(9, 20, 31), (25, 17, 18)], (12, 9, 16)
    check_stitching(shapes, size, lambda *words: two_ranks(lambda: trainkit.run(*words, *DDP)))
    check_stitching(shapes, size, lambda *words: trainkit.run(*words, *DDP, "parallel.processes=3"))


def test_training_on_patches_resumes_under_another_layout(two_ranks):
    for index, volume in enumerate(scans([(9, 20, 31), (25, 17, 18), (20, 20, 20)])):
        write(f"scans/{index}.h5", scan=volume["scan"], y=volume["scan"][:1] ** 2)
    words = "model=test_patches.conv", "data.train=scans", "data.layout=files", "data.patch={size:[8,8,8],per_sample:4}"
    words += "task.target=y", "task.loss=torch.nn.MSELoss", "data.batch_size=5", "trainer.epochs=2"
    two_ranks(lambda: trainkit.run(*words, *DDP, "hydra.run.dir=run", "trainer.max_steps=4"))
    close(weights(trainkit.run(*words, "checkpoint.load=run", "placement=sim:0")), weights(trainkit.run(*words)))


def test_whole_samples_of_unequal_shape(caplog):
    volumes = [each["place"] for each in scans([(2, 5, 3), (4, 2, 3)])]
    alone = steps(splits("scans", {"place": "place"}, layout="files", batch_size=1).get("train"))
    assert all(np.array_equal(step[0]["place"], volume) for step, volume in zip(alone, volumes, strict=True))
    padded = read("scans", {"place": {"pad": True}}, layout="files")
    assert padded["place_lengths"].tolist() == [[2, 5, 3], [4, 2, 3]]
    assert np.array_equal(padded["place"][1], np.pad(volumes[1], [(0, 0), (0, 3), (0, 0)]))
    assert not caplog.text


def test_patches_that_do_not_fit_are_named(caplog):
    write("scans/a.h5", scan=np.ones((8, 8)), mask=np.ones((8, 8)))
    write("scans/b.h5", scan=np.ones((3, 8)), mask=np.ones((3, 8)))
    read("scans", layout="files", patch={"size": [4, 4]})
    assert "larger than scans/b.h5" in caplog.text
    write("scans/c.h5", scan=np.ones((8, 8)), mask=np.ones((8, 7)))
    with pytest.raises(TrainkitError, match=r"scans/c\.h5.*differ in shape"):
        read("scans", layout="files", patch={"size": [4, 4]})
    assert len(read("scans", layout="files", patch={"size": [4, 4]}, on_error="skip")["scan"]) == 2
    words = "command=predict", "data.test=scans/a.h5", "data.layout=files", "data.fields={x:scan}", "output=out.h5"
    assert "cannot be stitched" in refusal(*words, "data.patch.size=[4,4]", model=nn.Linear(4, 1))

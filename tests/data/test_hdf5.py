import os
import subprocess
import sys
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import read, splits, write
from support import close, refusal, shared, weights

import trainkit
from trainkit import TrainkitError

CONVERT = "command=convert", "output=out.h5"


@pytest.mark.parametrize(
    ("name", "key", "shape", "total"),
    [
        ("array.mat", "a1x2", (2, 1), 3),
        ("blosc_bigendian.h5", "i4", (10,), 45),
        ("smpl_compound_chunked.h5", "CompoundChunked/d_name", (6, 5, 10), 2700),
        ("smpl_enum.h5", "EnumTest", (10,), 20),
        ("test_szip.h5", "dset_szip", (40, 20), 319600),
        ("energy_complex.h5", "building1/elec/meter1/table/values_block_0", (14, 3), 17700),
        ("sample_data_2_gzip.h5", "data", (10, 8, 6, 5), 8638800),
        ("adata.h5ad", "obsm/array", (30, 50), 727.048294797),
        ("test_vlen_datasets_latest.hdf5", "vlen_int32_data", (3, 3), 15),
        ("test_compressed_chunked_datasets_latest.hdf5", "float/float32lzf", (7, 5), 595),
        ("test_file.hdf5", "links_group/external_link", (21,), 0),
        ("test_file_ext.hdf5", "external_dataset", (21,), 0),
        ("array.h5", "bool", (2, 2), 2),
        ("h5ex_d_zstd.h5", "DS1", (2, 512, 1024), 133693440),
    ],
)
def test_other_peoples_files(name, key, shape, total):
    values = read(shared(f"hdf5/{name}"), {"x": key})["x"]
    assert values.shape == shape and values.double().sum().item() == pytest.approx(total, rel=1e-6)
    trainkit.run(*CONVERT, f"data.train={shared(f'hdf5/{name}')}", f"data.fields.x={key}")
    close(read("out.h5", {"x": key})["x"], values, 0)


def test_other_peoples_text_lists_and_fill_values():
    text = read(
        shared("hdf5/test_string_datasets_latest.hdf5"), {"a": "variable_length_utf8", "b": "fixed_length_ascii"}
    )
    assert text["a"] == text["b"] == [f"string number {index}" for index in range(10)]
    assert read(shared("hdf5/test_vlen_datasets_latest.hdf5"), {"x": "vlen_issue_247"})["x_lengths"].tolist() == [
        3,
        0,
        5,
    ]
    assert read(shared("hdf5/array.h5"), {"x": "float_arr"})["x"].shape == (2, 2, 2)
    climate = next(shared("hdf5").glob("*.nc"))
    with pytest.raises(TrainkitError, match=r"noy has a missing value.*data\.fields\.noy\.fill"):
        read(climate, {"noy": "noy"})
    assert read(climate, {"noy": {"fill": 0}})["noy"].double().sum().item() == pytest.approx(0.0002422393636)
    colours = splits(shared("hdf5/smpl_enum.h5"), {"x": {"key": "EnumTest", "category": True}}).fitted()
    assert list(colours.vocabularies["x"].words.to_pylist()) == ["BLACK", "BLUE", "GREEN", "RED", "WHITE"]


@pytest.mark.parametrize(
    ("name", "key", "cause"),
    [
        ("Tables_lzo1.h5", "tuple0/var3", "filter lzo"),
        ("smpl_compound_chunked.h5", "CompoundChunked", "CompoundChunked/d_name"),
        ("test_file.hdf5", "links_group/broken_soft_link", "missing"),
        ("test_file.hdf5", "links_group/external_link_to_missing_file", "missing_file.hdf5"),
    ],
)
def test_other_peoples_files_that_cannot_be_read(name, key, cause):
    message = refusal(*CONVERT, f"data.train={shared(f'hdf5/{name}')}", f"data.fields.x={key}")
    assert name in message and cause in message and not Path("out.h5").exists()


@pytest.mark.parametrize("name", ["Blosc", "Blosc2", "Bitshuffle", "BZip2", "LZ4", "Zstd"])
def test_plugin_filters(name):
    hdf5plugin.register(force=True)  # or netCDF4's plugins, which h5py cannot write with, may stand in
    values = np.arange(600.0).reshape(100, 6)
    close(read(write(x=values, options=getattr(hdf5plugin, name)()))["x"], torch.from_numpy(values).float(), 0)


def test_many_files_attributes_types_and_virtual_sources():
    packed = np.array([(1, 0.5), (2, 1.5)], [("small", "u1"), ("value", ">f4")])
    for index in range(2):
        with h5py.File(write(f"parts/{index}.bin", **{"group/table": packed, "scalar": 7.0 + index}), "a") as file:
            file["group"].attrs["site"] = ["north", "east"][index]
    fields = {
        "small": "group/table/small",
        "value": "group/table/value",
        "scalar": "scalar",
        "site": {"key": "group@site", "category": True},
    }
    found = read("parts", fields)
    assert {name: each.tolist() for name, each in found.items()} == {
        "small": [1, 2] * 2,
        "value": [0.5, 1.5] * 2,
        "scalar": [7, 7, 8, 8],
        "site": [1, 1, 0, 0],
    }
    assert [each.dtype for each in found.values()] == [torch.uint8, torch.float32, torch.float32, torch.int64]

    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource(write("source.h5", x=np.arange(4.0)), "x", (4,))
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert read("virtual.h5")["x"].tolist() == [0, 1, 2, 3]
    os.remove("source.h5")
    with pytest.raises(TrainkitError, match=r"virtual\.h5.*source\.h5"):
        read("virtual.h5")


def cubes():
    for index in range(8):
        write(f"cubes/{index % 2}/{index}.h5", dataset=np.full((2, 2, 2), float(index)), label=f"class {index % 2}")


CUBES = {"x": {"key": "dataset", "shape": [-1]}, "y": {"key": "label", "category": True}}


def test_one_sample_in_each_file():
    cubes()
    found = read("cubes", CUBES, layout="files")
    assert (
        found["x"].shape == (8, 8)
        and found["x"][:, 0].tolist() == [0, 2, 4, 6, 1, 3, 5, 7]
        and found["y"].tolist() == [0] * 4 + [1] * 4
    )
    assert len(set(read("cubes", CUBES, layout="files", fraction=0.5)["x"][:, 0].tolist())) == 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, 900), "truncated"),
        (lambda path: write(path, dataset=np.ones((3, 3, 3)), label="a"), "shape (27,)"),
        (lambda path: write(path, data=np.ones((2, 2, 2)), label="a"), "keys present are: data, label"),
        (lambda path: write(path, dataset=np.full((2, 2, 2), np.nan), label="a"), "non-finite"),
        (lambda path: write(path, dataset=np.full((2, 2, 2), 1e300), label="a"), "does not fit float32"),
    ],
)
def test_a_bad_file_is_named_or_left_out(damage, cause):
    cubes()
    damage("cubes/1/3.h5")
    words = *CONVERT, "data.train=cubes", "data.layout=files", "data.fields.x={key:dataset,shape:[-1]}"
    message = refusal(*words)
    assert "cubes/1/3.h5" in message and cause in message
    assert [each["file"] for each in trainkit.run(*words, "data.on_error=skip")["skipped"]] == ["cubes/1/3.h5"]
    assert read("out.h5")["x"][:, 0].tolist() == [0, 2, 4, 6, 1, 5, 7]
    assert sorted(
        read("cubes", CUBES, layout="files", on_error="skip", shuffle=True, batch_size=1)["x"][:, 0].tolist()
    ) == [0, 1, 2, 4, 5, 6, 7]


def test_other_bad_input():
    assert "x has 3, y has 2" in refusal(*CONVERT, f"data.train={write(x=np.ones(3), y=np.ones(2))}")
    assert "data.h5, row 1: x holds inf" in refusal(*CONVERT, f"data.train={write(x=[0, np.inf])}")
    os.mkdir("empty")
    assert "folder is empty" in refusal(*CONVERT, "data.train=empty")
    with h5py.File("vast.h5", "w") as file:
        file.create_dataset("x", (2, 2**20, 2**20), "f4", chunks=True)
    assert "4 GiB" in refusal(*CONVERT, "data.train=vast.h5")


def test_locks():
    write(x=np.ones(3))
    source = splits("data.h5").get("train")
    assert len(list(source.batches(0, 0, 0, 1))) == 1
    hold = "import h5py; file = h5py.File('data.h5', 'a'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"\n"  # our reading left no lock behind
        assert "data.locking=false" in refusal(*CONVERT, "data.train=data.h5")
        assert read("data.h5", locking=False)["x"].tolist() == [1, 1, 1]
        writer.communicate(b"\n")


def order(source, epoch=0, start=0, rank=0, world=1):
    return [batch[0].fields["i"].tolist() if batch else [] for batch in source.batches(epoch, start, rank, world)]


@pytest.mark.slow
@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 700), min_size=1, max_size=3),
    chunk=st.sampled_from([None, 1, 16, 300]),
    buffer=st.sampled_from([2000, 20_000, 10**6]),
    batch_size=st.integers(5, 200),
    world=st.sampled_from([2, 3, 5]),
    fraction=st.sampled_from([1.0, 0.7]),
)
def test_the_order_is_one_whatever_the_processes_or_the_start(lengths, chunk, buffer, batch_size, world, fraction):
    pieces = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    files = [
        write(f"{n}.h5", i=each, options={"chunks": chunk and (min(chunk, len(each)),)})
        for n, each in enumerate(pieces)
    ]
    source = splits(files, shuffle=True, shuffle_buffer=buffer, batch_size=batch_size, fraction=fraction).get("train")
    whole = order(source)
    flat = [row for batch in whole for row in batch]
    assert len(flat) == len(set(flat)) == max(1, round(sum(lengths) * fraction))
    assert len(flat) < 20 or (flat != sorted(flat) and order(source, epoch=1) != whole)
    assert order(source, start=len(whole) // 2) == whole[len(whole) // 2 :]
    shares = zip(*(order(source, rank=rank, world=world) for rank in range(world)), strict=True)
    assert [sorted(row for share in batch for row in share) for batch in shares] == [sorted(batch) for batch in whole]


@pytest.mark.slow
def test_each_process_reads_its_share_and_sorted_labels_mix():
    rows = 200_000
    write(i=np.arange(rows), x=np.ones((rows, 30), "f4"), options={"chunks": None})
    source = splits("data.h5", shuffle=True, shuffle_buffer=2_000_000, batch_size=512).get("train")

    def bytes_read(**where):
        before = psutil.Process().io_counters().read_chars
        batches = order(source, **where)
        return psutil.Process().io_counters().read_chars - before, batches

    whole, batches = bytes_read()
    assert bytes_read(rank=1, world=4)[0] < 0.3 * whole and bytes_read(start=len(batches) * 9 // 10)[0] < 0.2 * whole
    late_halves = [np.mean(np.array(batch) >= rows // 2) for batch in batches[:-1]]
    assert min(late_halves) > 0.35 and max(late_halves) < 0.65


def test_descriptors_stay_flat():
    cubes()
    source = splits("cubes", CUBES, layout="files", batch_size=2).get("train")
    before = psutil.Process().num_fds()
    for epoch in range(20):
        list(source.batches(epoch, 0, 0, 1))
    assert psutil.Process().num_fds() <= before


@pytest.mark.slow
def test_converted_data_trains_the_same():
    words = "recipe=recsys", "trainer.max_steps=3", "data.val=null"
    trainkit.run(*words, *CONVERT)
    with h5py.File("out.h5") as file:
        assert file["numbers"].shape == (143_060, 3) and file["numbers"].chunks is None
    close(weights(trainkit.run(*words, "data.train=out.h5")), weights(trainkit.run(*words)), 0)


def test_a_dataset_converts():
    trainkit.run(*CONVERT, "data.train={_target_:models.clicks}", "data.batch_size=5")
    from models import clicks

    close(read("out.h5"), clicks().datasets, 0)


def test_an_odd_first_file_is_the_one_left_out():
    cubes()
    write("cubes/0/0.h5", dataset=np.ones(5), label="a")
    assert read("cubes", CUBES, layout="files", on_error="skip")["x"][:, 0].tolist() == [2, 4, 6, 1, 3, 5, 7]


def test_batches_that_are_kept_are_never_written_again():
    for index in range(12):
        write(f"large/{index:02}.h5", x=np.full(1 << 20, index, "f4"))
    batches = splits("large", layout="files", batch_size=1).get("train").batches(0, 0, 0, 1)
    kept = [batch[0].fields["x"][0, :3] for index, batch in enumerate(batches) if index % 4 == 0]
    assert [each.tolist() for each in kept] == [[0] * 3, [4] * 3, [8] * 3]

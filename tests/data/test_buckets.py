"""Data in a bucket gives what a copy on a disk gives, and what h5py and Arrow wrote."""

import gzip
import os
import re
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.sparse
import torch
from reading import concatenated, listed, parquet, read, splits, steps, text, write
from support import close, weights

import trainkit
from trainkit import TrainkitError, addresses
from trainkit.data.files import list_files
from trainkit.data.storage import BUCKET

pytestmark = pytest.mark.slow
X = np.random.default_rng(0).random((6000, 64), np.float32)
BEYOND = {"shuffle": True, "shuffle_buffer": X.nbytes // 3, "batch_size": 100}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(addresses, "_PAUSES", (0, 0, 0))


def upload(bucket, *paths):
    """Copy files and folders, and return the first one's address."""
    for path in map(Path, paths):
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            bucket[str(file)] = file.read_bytes()
    bucket.server.requests()
    return f"{bucket}/{paths[0]}"


def fetched(bucket):
    """The ranges that were asked for since the last call."""
    return [tuple(map(int, re.findall(r"\d+", wanted))) for _, _, wanted in bucket.server.requests() if wanted]


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert torch.equal(found[name], values) if torch.is_tensor(values) else found[name] == values


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (64, 64)},
        {"chunks": (500, 24), "compression": "gzip", "shuffle": True},
        {"chunks": (16, 64)},
        {"chunks": (256, 64), **hdf5plugin.Zstd()},
    ],
    ids=["contiguous", "chunked", "gzip", "tiny chunks", "zstd"],
)
def test_shuffled_rows_through_a_cache_smaller_than_the_data(bucket, storage):
    address = upload(bucket, write(x=X, options=storage))
    found = read(address, **BEYOND, cache_size=X.nbytes * 2 // 3)
    assert_same(found, read("data.h5", **BEYOND))
    assert sorted(found["x"].tolist()) == sorted(X.tolist())


def test_text_lists_compounds_and_sparse_matrices(bucket):
    matrix = scipy.sparse.random(50, 30, 0.2, "csr", np.float32, 0)
    with h5py.File("data.h5", "w", userblock_size=512) as file:
        file["name"] = [f"row {index}" for index in range(50)]
        file["pair"] = np.array([(index, -index) for index in range(50)], "i4,f4")
        lists = file.create_dataset("list", 50, h5py.vlen_dtype("i4"))
        for index in range(50):
            lists[index] = range(index % 3 + 1)
        file.create_group("X").update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
    fields = {"name": "name", "second": "pair/f1", "list": "list", "X": "X"}
    found = read(upload(bucket, "data.h5"), fields)
    assert_same(found, read("data.h5", fields))
    assert np.array_equal(found["X"], matrix.toarray())


@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 16, 16, 16)}], ids=["contiguous", "chunked"])
@pytest.mark.parametrize("patch", [{}, {"size": [8, 8, 8], "per_sample": 2}], ids=["whole", "patches"])
def test_a_file_for_each_sample(bucket, storage, patch):
    for index in range(5):
        write(f"scans/{index}.h5", storage, scan=np.random.default_rng(index).random((2, 32, 32, 32), np.float32))
    options = {"layout": "files", "patch": patch, "shuffle": True, "batch_size": 2}
    assert_same(read(upload(bucket, "scans"), **options), read("scans", **options))


def test_windows(bucket):
    options = {"window": {"length": 5, "stride": 3}, "shuffle_buffer": 100_000}
    found = read(upload(bucket, write(x=X)), **options)["x"]
    assert torch.equal(found, torch.from_numpy(X).unfold(0, 5, 3).transpose(1, 2))


def test_partitioned_parquet(bucket):
    for day in (1, 2, 10):
        parquet(f"days/day={day}/part.parquet", x=[day + 0.5, -day], unread=["a", "b"])
    text("", "days/_SUCCESS")
    bucket["days/"], bucket["days/day=1/"] = b"", b""
    found = listed(upload(bucket, "days"), {"x": "x", "day": "day"})
    assert found == {"x": [1.5, -1, 2.5, -2, 10.5, -10], "day": [1, 1, 2, 2, 10, 10]}


def test_only_the_named_columns_of_parquet_are_fetched(bucket):
    columns = dict(zip("abcdefgh", np.random.default_rng(0).random((8, 100_000), np.float32), strict=True))
    assert np.array_equal(read(upload(bucket, parquet(**columns)), {"c": "c"})["c"], columns["c"])
    assert sum(last + 1 - first for first, last in fetched(bucket)) < os.path.getsize("table.parquet") / 4


def test_a_list_of_csv_and_json_lines_from_both_kinds_of_place(bucket):
    upload(bucket, text(gzip.compress(b"x,y\n1,2\n"), "a.csv.gz"), text('{"x": 3, "y": 4}\n', "b.jsonl"))
    files = [f"{bucket}/b.jsonl", text("x,y\n5,6\n"), f"{bucket}/a.csv.gz"]
    assert listed(files) == {"x": [3, 5, 1], "y": [4, 6, 2]}


def test_a_table_is_parsed_again_only_once_it_is_replaced(bucket):
    bucket["a.csv"] = b"x\n1\n2\n"
    assert listed(f"{bucket}/a.csv") == {"x": [1, 2]}
    bucket.server.requests()
    assert listed(f"{bucket}/a.csv") == {"x": [1, 2]}
    assert not fetched(bucket)
    bucket["a.csv"] = b"x\n3\n4\n"
    assert listed(f"{bucket}/a.csv") == {"x": [3, 4]}


@pytest.mark.parametrize("order", ["natural", "name"])
def test_folders_and_globs_give_the_files_that_they_give_on_a_disk(bucket, order):
    names = "a/day_2.csv a/day_10.csv a/b/day_1.csv a/b.csv a/.hidden.csv a/.git/c.csv a/d[1].csv ab/e.csv a/b/c/f.txt"
    upload(bucket, *(text("x", name) for name in names.split()))
    patterns = "a a/ a/*.csv a* a/** a/**/*.csv */b/* a/day_?.csv a/d[1].csv a/[bd]* a/.h* a/d**.csv"
    remote, local = (
        list_files([root + pattern for pattern in patterns.split()], "data.train", order) for root in (f"{bucket}/", "")
    )
    assert [file.path.removeprefix(f"{bucket}/") for file in remote] == [file.path for file in local]
    assert [(file.steps, file.is_named) for file in remote] == [(file.steps, file.is_named) for file in local]


def test_a_listing_goes_past_the_thousand_objects_of_a_page(bucket):
    bucket.fill([f"many/{index}.csv" for index in range(1100)])
    files = list_files(f"{bucket}/many/*.csv", "data.train")
    assert [file.path for file in files] == [f"{bucket}/many/{index}.csv" for index in range(1100)]


def test_a_resume_may_move_between_a_disk_and_a_bucket(bucket):
    address = upload(bucket, write(x=X, options={"chunks": (64, 64)}))
    remote, local = (splits(path, **BEYOND).get("train") for path in (address, "data.h5"))
    assert remote.resume_conditions() == local.resume_conditions()
    np.testing.assert_equal(steps(remote, 2, start=41, epoch=3), steps(local, 2, epoch=3)[41:])


@pytest.mark.parametrize("storage", [{}, {"chunks": (1, 1 << 14), "compression": "gzip"}], ids=["contiguous", "gzip"])
def test_a_process_fetches_only_its_share(bucket, storage):
    x = np.random.default_rng(0).random((192, 1 << 14), np.float32)
    options = {"shuffle": True, "shuffle_buffer": x.nbytes // 3}
    source = splits(upload(bucket, write(x=x, options=storage)), **options).get("train")
    assert sum(part.rows for batch in source.batches(0, 0, 1, 4) for part in batch) == len(x) // 4
    noted = 32 * x[0].nbytes if storage else 0  # the chunks of the rows by which a later run knows this data
    assert sum(last + 1 - first for first, last in fetched(bucket)) < 0.3 * x.nbytes + noted


def test_an_epoch_from_the_cache_costs_one_request(bucket):
    source = splits(upload(bucket, write(x=X, options={"chunks": (256, 64)})), **BEYOND).get("train")
    list(source.batches(0, 0, 0, 1))
    bucket.server.requests()
    assert len(list(source.batches(1, 0, 0, 1))) == 60
    assert len(bucket.server.requests()) == 1


@pytest.mark.parametrize(("change", "on_error"), [("replaced", "skip"), ("shortened", "fail"), ("removed", "fail")])
def test_an_object_that_changes_in_an_epoch_gives_none_of_its_new_bytes(bucket, change, on_error):
    address = upload(bucket, write(x=X, options={"chunks": (16, 64)}))
    batches = splits(address, **BEYOND | {"shuffle_buffer": X.nbytes // 8}, on_error=on_error).get("train")
    batches = batches.batches(0, 0, 0, 1)
    next(batches)
    if change == "removed":
        bucket.client.delete_object(Bucket=bucket.name, Key="data.h5")
    else:
        upload(bucket, write(x=-X if change == "replaced" else -X[:100], options={"chunks": (16, 64)}))
    with pytest.raises(TrainkitError, match=f"{address} was {'removed' if change == 'removed' else 'replaced'} during"):
        for (part,) in batches:
            assert part.fields["x"].min() >= 0


def test_a_replaced_object_is_noticed_though_all_its_bytes_are_cached(bucket):
    upload(bucket, write("all/data.h5", x=X[:100]))
    source = splits(f"{bucket}/all", shuffle_buffer=1).get("train")
    list(source.batches(0, 0, 0, 1))
    upload(bucket, write("all/data.h5", x=-X[:100]))
    with pytest.raises(TrainkitError, match=r"all/data\.h5 was replaced during the run"):
        list(source.batches(1, 0, 0, 1))


def test_failed_and_dropped_requests_change_nothing(bucket):
    address = upload(bucket, write(x=X, options={"chunks": (64, 64)}))
    bucket.server.misbehave(failing=0.05, dropping=0.05)
    assert_same(read(address, **BEYOND), read("data.h5", **BEYOND))


@pytest.mark.parametrize("chunks", [None, (16, 64)], ids=["directly", "through h5py"])
def test_a_lasting_fault_names_the_address_and_is_not_skipped(bucket, chunks):
    address = upload(bucket, write(x=X, options={"chunks": chunks}))
    batches = splits(address, **BEYOND, on_error="skip").get("train").batches(0, 0, 0, 1)
    bucket.server.misbehave(denied="data.h5")
    with pytest.raises(TrainkitError, match=f"^data.train: cannot read {address}: .* credentials"):
        list(batches)


@pytest.mark.parametrize("name", ["nothing.h5", "nothing/", "*.h5"])
def test_an_address_without_files(bucket, name):
    with pytest.raises(TrainkitError, match=f"data.train={bucket}/.*: there is no such file or folder"):
        read(f"{bucket}/{name}")


def test_a_folder_is_read_though_the_server_denies_that_it_is_a_file(bucket):
    upload(bucket, text("x\n1\n", "only/a.csv"))
    bucket.server.misbehave(denied="only")  # a listing has no key in its path
    assert [file.path for file in list_files(f"{bucket}/only", "data.train")] == [f"{bucket}/only/a.csv"]


def test_a_fault_while_hdf5_opens_a_file_is_not_taken_for_damage(bucket):
    upload(bucket, write("only/a.h5", x=X[:4]))
    bucket.server.misbehave(denied="a.h5")
    with pytest.raises(TrainkitError, match=f"^data.train: cannot read {bucket}/only/a.h5: .* credentials"):
        read(f"{bucket}/only", on_error="skip")


def test_a_cache_without_room_is_refused(bucket):
    with pytest.raises(TrainkitError, match=r"data\.cache_size is too small"):
        read(upload(bucket, write(x=X[:4])), cache_size=100)


def test_a_truncated_object(bucket):
    bucket["data.h5"] = Path(write(x=X)).read_bytes()[:100_000]
    with pytest.raises(TrainkitError, match=f"{bucket}/data.h5: the file is truncated"):
        read(f"{bucket}/data.h5")


@pytest.mark.parametrize(("target", "fields"), [("own", {"x": "x"}), ("x", {"x": "x"}), ("elsewhere", {})])
def test_an_external_link_is_refused(bucket, target, fields):
    write("other.h5", **{target: np.ones(4)})
    with h5py.File("data.h5", "w") as file:
        file.update(own=np.zeros(4), x=h5py.ExternalLink("other.h5", target))
    with pytest.raises(TrainkitError, match=rf"{bucket}/data.h5 has external links \(x to other.h5\)"):
        read(upload(bucket, "data.h5", "other.h5"), fields)


def virtual(source):
    with h5py.File("data.h5", "w") as file:
        file["own"], layout = np.arange(4.0), h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource(source, "own", (4,))
        file.create_virtual_dataset("x", layout)
    return "data.h5"


def test_a_virtual_dataset_over_its_own_file(bucket):
    assert listed(upload(bucket, virtual(".")), {"x": "x"}) == {"x": [0, 1, 2, 3]}


def test_a_virtual_dataset_over_another_file_is_refused(bucket):
    with pytest.raises(TrainkitError, match=f"{bucket}/data.h5: x is a virtual dataset over other.h5"):
        read(upload(bucket, virtual(write("other.h5", own=np.ones(4))), "other.h5"), {"x": "x"})


def test_external_storage_is_refused(bucket):
    write(x=np.ones(4), options={"external": [("x.raw", 0, 32)]})
    with pytest.raises(TrainkitError, match=f"{bucket}/data.h5: x has external storage in x.raw"):
        read(upload(bucket, "data.h5", "x.raw"))


def test_a_zarr_store_is_named(bucket):
    upload(bucket, text("{}", "cube/.zgroup"), text("\0", "cube/x/0.0"))
    with pytest.raises(TrainkitError, match=f"{bucket}/cube is a Zarr store"):
        read(f"{bucket}/cube")


def test_a_vocabulary(bucket):
    bucket["ids.txt"] = b"c\nb\na\n"
    assert listed(text("id\na\nc\n"), {"id": {"vocabulary": f"{bucket}/ids.txt"}}) == {"id": [2, 0]}


def numbers_in(paths):
    return torch.utils.data.TensorDataset(torch.tensor([float(Path(path).read_text()) for path in paths]))


def test_a_reader_opens_its_files_as_it_would_on_a_disk(bucket):
    for name, number in {"a/x.own": b"1", "b/x.own": b"2", "b/y.own": b"3"}.items():
        bucket[f"files/{name}"] = number
    source = splits(f"{bucket}/files", reader="test_buckets.numbers_in", cache="cache").get("train")
    ((part,),) = source.batches(0, 0, 0, 1)
    assert part.fields[0].tolist() == [1, 2, 3]


def test_converting(bucket):
    for day in (1, 2):
        bucket[f"days/{day}.csv"] = f"x\n{day}\n".encode()
    trainkit.run("command=convert", f"data.train={bucket}/days", f"output={bucket}/all.h5")
    assert listed(f"{bucket}/all.h5") == {"x": [1, 2]}


def test_a_run_from_a_bucket_resumes_from_a_disk_as_if_unbroken(bucket):
    address = upload(bucket, write(x=X[:600], y=X[:600, :1], options={"chunks": True}))
    words = "model={_target_:torch.nn.Linear,in_features:64,out_features:1}", "task.loss=torch.nn.MSELoss"
    words += "task.target=y", "data.shuffle_buffer=50000", "data.batch_size=50", "trainer.epochs=2"
    unbroken = trainkit.run(*words, "data.train=data.h5", "data.val=data.h5")
    begun = trainkit.run(*words, f"data.train={address}", f"data.val={address}", "trainer.max_steps=17")
    resumed = trainkit.run(*words, "data.train=data.h5", f"data.val={address}", f"checkpoint.load={begun['folder']}")
    close(weights(resumed), weights(unbroken), 0)


def test_storage_that_is_not_s3():
    import fsspec

    fsspec.filesystem("memory").pipe("memory://of-a-test/data.h5", Path(write(x=X)).read_bytes())
    assert np.array_equal(read("memory://of-a-test/*.h5", shuffle_buffer=1)["x"], X)


def test_a_password_in_an_address_is_not_in_the_parse_cache(monkeypatch):
    from fsspec import register_implementation
    from fsspec.implementations.memory import MemoryFileSystem

    class Guarded(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("guarded://me:made-up-password@"))

    register_implementation("guarded", Guarded, clobber=True)
    Guarded().pipe("host/tables/a.csv", b"x\n1\n")
    source = splits("guarded://me:made-up-password@host/tables", cache="cache").get("train")
    assert concatenated(source.batches(0, 0, 0, 1))["x"].tolist() == [1]
    stored = b"".join(path.read_bytes() for path in Path("cache").iterdir())
    assert b"guarded://host/tables/a.csv" in stored
    assert b"made-up-password" not in stored


def test_the_cache_gives_any_range_and_stays_within_its_size():
    from concurrent.futures import ThreadPoolExecutor

    from trainkit.data.storage.cache import Cache

    class Remote:
        contents = np.random.default_rng(0).bytes(200_000)

        def download_into(self, memory, start):
            memory[:] = self.contents[start : start + len(memory)]

    def check(seed):
        start, length, other = np.random.default_rng(seed).integers([190_000, 10_000, 190_000]).tolist()
        cache.fetch(remote, other, other + 5000)
        cache.read_into(remote, memoryview(found := bytearray(length)), start, start + 3000)
        return found == remote.contents[start : start + length]

    cache, remote = Cache(Path("cache"), 30_000), Remote()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(1000)))
    cache.close()
    assert 20_000 < os.fstat(cache._file.fileno()).st_size <= 30_000


def test_a_forked_process_reads_with_its_own_cache(bucket):
    source = splits(upload(bucket, write(x=X)), shuffle_buffer=1).get("train")
    parents = BUCKET.cache
    if not (child := os.fork()):
        is_right = False
        try:
            is_right = np.array_equal(source.read(np.arange(len(X)))["x"], X) and BUCKET.cache is not parents
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0

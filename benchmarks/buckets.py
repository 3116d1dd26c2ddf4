"""A shuffled epoch from a bucket whose every reply takes 30 ms more; and memory and disk as the data grows.

The server is a small one of our own that sends ranges with `sendfile`, since the tests' would be the bottleneck.
Arguments choose parts.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import re
import socketserver
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import s3fs
from common import HERE, interleaved, ratios, report, scratch, seconds
from hdf5 import opened

from trainkit.base.memory import PeakWatch

sys.path.append(str(HERE.parent / "tests"))
from s3 import environment

DELAY = 0.03  # seconds
ROWS, WIDTH, CHUNK_ROWS = 4_000_000, 64, 1024  # twice the default shuffle buffer
COLUMNS = 16  # of the Parquet
REPEATS = int(os.environ.get("REPEATS", 5))


class Handler(socketserver.StreamRequestHandler):
    """HEAD and GET of the files in the working folder. It shares the client's processors, so it does little."""

    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            while request := b"".join(itertools.takewhile(bytes.strip, self.rfile)).decode():
                time.sleep(DELAY)
                self.reply(*request.split()[:2], re.search(r"bytes=(\d+)-(\d+)", request))

    def reply(self, method: str, url: str, wanted: re.Match[str] | None) -> None:
        with open(os.path.basename(url.partition("?")[0]), "rb", 0) as file:
            found = os.fstat(file.fileno())
            first, last = map(int, wanted.groups()) if wanted else (0, found.st_size - 1)
            self.wfile.write(
                f"HTTP/1.1 {206 if wanted else 200} OK\r\nContent-Length: {last + 1 - first}\r\n"
                f'Content-Range: bytes {first}-{last}/{found.st_size}\r\nETag: "{found.st_mtime_ns}"\r\n\r\n'.encode()
            )
            while method == "GET" and first <= last:
                first += os.sendfile(self.connection.fileno(), file.fileno(), first, last + 1 - first)


class Server(socketserver.ThreadingTCPServer):
    request_queue_size, daemon_threads = 256, True


@contextlib.contextmanager
def serving() -> Iterator[None]:
    with Server(("127.0.0.1", 0), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        os.environ.update(environment(f"http://127.0.0.1:{server.server_address[1]}"))
        try:
            yield
        finally:
            process.kill()


def write_rows(path: str, rows: int) -> str:
    block = np.random.default_rng(0).random((100_000, WIDTH), np.float32)
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (rows, WIDTH), np.float32, chunks=(CHUNK_ROWS, WIDTH))
        for start in range(0, rows, len(block)):
            x[start : start + len(block)] = block + start
    return f"s3://bucket/{path}"


def write_table(path: str, rows: int) -> str:
    block = np.random.default_rng(0).random((100_000, COLUMNS), np.float32)
    table = pa.table(list(block.T), [f"x{index}" for index in range(COLUMNS)])
    with pyarrow.parquet.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
        for _ in range(rows // len(block)):
            writer.write_table(table)
    return f"s3://bucket/{path}"


def ours(address: str) -> float:
    """Rows a second, from the request for an epoch to its last batch. The file's new version has nothing cached."""
    os.utime(os.path.basename(address))
    source = opened(address)
    return ROWS / seconds(lambda: sum(batch[0].rows for batch in source.batches(0, 0, 0, 1)))


def download(client: s3fs.S3FileSystem, address: str, part: int, at_once: int) -> float:
    """Parts of the file, fetched at once and written to a local file."""
    size = client.size(address)
    with open("copy", "wb") as copy, ThreadPoolExecutor(at_once) as pool:

        def get(start: int) -> None:
            os.pwrite(copy.fileno(), client.cat_file(address, start=start, end=min(start + part, size)), start)

        took = seconds(lambda: list(pool.map(get, range(0, size, part))))
    os.remove("copy")
    return ROWS / took


def through_h5py(client: s3fs.S3FileSystem, address: str, **options: object) -> float:
    """Whole chunks in random order, for two seconds. Single rows in random order would be a thousand times slower."""
    with client.open(address, **options) as remote, h5py.File(remote) as file:
        x, start, count = file["x"], time.perf_counter(), 0
        for chunk in np.random.default_rng(0).permutation(ROWS // CHUNK_ROWS):
            count += len(x[chunk * CHUNK_ROWS : (chunk + 1) * CHUNK_ROWS])
            if time.perf_counter() > start + 2:
                break
        return count / (time.perf_counter() - start)


def speed() -> None:
    address = write_rows("rows.h5", ROWS)
    client = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 64})
    choices = {
        "a parallel download": [
            functools.partial(download, client, address, megabytes << 20, at_once)
            for megabytes, at_once in ((8, 10), (4, 32))  # the first are the AWS command line's
        ],
        "h5py on an s3fs file": [
            functools.partial(through_h5py, client, address, **options) for options in ({}, {"cache_type": "none"})
        ],
    }
    peers = {name: max(ways, key=lambda rate: rate()) for name, ways in choices.items()}
    rates = interleaved({"ours": functools.partial(ours, address), **peers}, REPEATS, 0)
    for peer, target in zip(peers, (">= 0.8", ">= 10"), strict=True):
        megabytes = {side: statistics.median(rates[side]) * WIDTH * 4 / 1e6 for side in ("ours", peer)}
        detail = ", ".join(f"{side} {each:,.0f} MB/s" for side, each in megabytes.items())
        report(f"buckets/a shuffled epoch, beside {peer}", ratios(rates["ours"], rates[peer]), target, detail)


def on_disk(folder: str) -> int:
    """The bytes of the files in a folder, with those that are open and have no name."""
    sizes = {}
    for path in [*Path("/proc/self/fd").iterdir(), *Path(folder).glob("*")]:
        with contextlib.suppress(OSError):
            if os.path.realpath(path).startswith(folder):
                sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values())


def footprint(address: str, options: dict[str, object]) -> tuple[int, int, float]:
    """The peaks of private memory and of the cache's folder, from opening on; and the epoch's rows a second."""
    folder, sizes, ended = os.path.abspath(f"cache-{os.getpid()}"), [], threading.Event()

    def watch_disk() -> None:
        while not ended.wait(0.2):
            sizes.append(on_disk(folder))

    threading.Thread(target=watch_disk, daemon=True).start()
    with PeakWatch() as watch:
        source = opened(address, cache=folder, **options)
        took = seconds(lambda: sum(batch[0].rows for batch in source.batches(0, 0, 0, 1)))
        ended.set()
        return watch.peak(), max(sizes), source.samples / took


def report_growth(kind: str, addresses: list[str], **options: object) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        few, many = pool.starmap(footprint, [(address, options) for address in addresses], 1)
    for name, before, after in zip(("peak private memory", "the cache"), few, many, strict=False):
        detail = f"{before / 1e6:.0f} to {after / 1e6:.0f} MB"
        report(f"buckets/{name} with ten times the {kind}", after / before, "< 1.1", detail)
    detail = f"{few[2]:,.0f} to {many[2]:,.0f}"
    report(f"buckets/shuffled rows a second with ten times the {kind}", many[2] / few[2], detail=detail)


def growth() -> None:
    addresses = [write_rows(f"{rows}.h5", rows) for rows in (600_000, 6_000_000)]
    report_growth("HDF5", addresses, shuffle_buffer="64MiB", cache_size="128MiB")


def parquet() -> None:
    addresses = [write_table(f"{rows}.parquet", rows) for rows in (600_000, 6_000_000)]
    report_growth(
        "Parquet",
        addresses,
        shuffle_buffer="16MiB",
        cache_size="40MiB",
        fields={"x": {"key": f"x{{0..{COLUMNS - 1}}}"}},
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "growth", "parquet"]:
        with scratch(), serving():
            globals()[part]()

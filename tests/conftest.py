import functools
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

if "gpu" not in sys.argv:  # simulated devices and CUDA cannot share a process
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and spinning threads would fight

import interpreters
import pytest
import quick_config  # noqa: F401
import torch
from hypothesis import HealthCheck, settings

import trainkit

# Configs name models by their test's module, here and in the processes that tests start.
TESTS = Path(__file__).parent
MODULES, PACKAGES = ({path.parent for path in TESTS.glob(f"*/{name}.py")} for name in ("test_*", "__init__"))
FOLDERS = [str(each) for each in (TESTS.parent, TESTS, *sorted(MODULES - PACKAGES))]
sys.path[:0] = FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(FOLDERS)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    os.environ["XDG_CACHE_HOME"] = cache = tempfile.mkdtemp(prefix="trainkit-tests-")
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    config.add_cleanup(gc.unfreeze)
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"ranks", "bucket"} & set(item.fixturenames):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each start of the simulator would search all of torch for garbage


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card, and `pytest -m gpu`")


@pytest.fixture(scope="session")
def forking_python():
    with interpreters.served() as python:
        yield python


@pytest.fixture(autouse=True)
def quick_interpreters(request, monkeypatch):
    if "new_interpreters" not in request.fixturenames and not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(sys, "executable", request.getfixturevalue("forking_python"))


@pytest.fixture
def new_interpreters():
    """The processes that this test starts are new interpreters, as a user's are, and not forks of a warm one."""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def strict_simulation(monkeypatch):
    """A test that compares dropout across devices turns this off again, with simulate.strict=false."""
    monkeypatch.setattr(trainkit, "run", functools.partial(trainkit.run, "simulate.strict=true"))


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def cards(request):
    """The names of two accelerators. With one real card, both are that card."""
    if request.param == "cuda":
        torch.backends.cudnn.allow_tf32 = False
        return "cuda:0", f"cuda:{min(1, torch.cuda.device_count() - 1)}"
    request.getfixturevalue("counters")
    return "sim:0", "sim:1"


@pytest.fixture
def counters():
    from trainkit import sim

    sim.start(2, strict=True)
    return sim.counters


@pytest.fixture(scope="session")
def ranks(forking_python):
    """`ranks[n](function)` runs the function in each of n processes, which stay up between tests."""
    from ranks import Ranks

    with Ranks(2, forking_python) as two, Ranks(3, forking_python) as three:
        yield {2: two.run, 3: three.run}


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("s3fs")
    import s3

    with s3.Server() as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty bucket on a local server, which this process and those that it starts can reach."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    yield s3_server.new_bucket()
    s3_server.misbehave()


@pytest.fixture
def two_ranks(ranks):
    return ranks[2]

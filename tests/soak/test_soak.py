import pytest
from support import ROOT

from soak import jobs
from soak.faults import FAULTS
from soak.trial import failure


@pytest.mark.parametrize("seed", range(10))
def test_a_random_job_equals_a_plain_loop(seed, ranks):
    assert failure(jobs.draw(seed), ranks) is None


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_can_still_be_planted(name):
    file, right, _ = FAULTS[name]
    assert (ROOT / "trainkit" / file).read_text().count(right) == 1

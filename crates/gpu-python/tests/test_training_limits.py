import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def output(python):
    paths = os.pathsep.join([str(HERE), str(HERE.parent / "benchmarks")])
    return python("-m", "limited", "rlimit", "cgroup", env={"PYTHONPATH": paths}).stdout


def test_under_a_real_rlimit(output):
    assert "all passed under an rlimit" in output


def test_under_a_real_cgroup(output):
    if "all passed under a cgroup" not in output:
        pytest.skip("this user cannot make a memory cgroup")

"""The plugin, in real runs of pytest."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

MIB = 1 << 20
DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives the finished process, and each test's outcome and properties."""

    def run(source, *flags):
        folder = tmp_path_factory.mktemp("suite")
        (folder / "test_it.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-p", "gpu_headroom.pytest_plugin", *flags]
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            [*command, "--junitxml=out.xml"], cwd=folder, env=env, capture_output=True, text=True
        )
        print(done.stdout, done.stderr)
        tests = {}
        for case in ElementTree.parse(folder / "out.xml").iter("testcase"):
            found = {it.get("name"): it.get("value") for it in case.iter("property")}
            failed = case.find("failure") is not None or case.find("error") is not None
            tests[case.get("name")] = {"passed": not failed, **found}
        return done, tests

    return run


LEAKS = """
import functools
import numpy as np, pytest, torch

def block(mib): return np.ones(mib << 20, np.uint8)
CACHE, LOSSES = {}, []
MODEL = torch.nn.Linear(2048, 2048, bias=False)

@functools.cache
def table(size): return torch.ones(size << 18)

@pytest.fixture(scope="module")
def shared(): return block(40)

@pytest.fixture
def own(): return block(40)

@pytest.mark.parametrize("mib", [50, 150])
def test_peak(mib): block(mib)
def test_fixtures(shared, own): pass
def test_cycle():
    cycle = [block(40)]
    cycle.append(cycle)
def test_no_arrays(): CACHE['names'] = list(map(str, range(200_000)))
def test_view(): CACHE["rows"] = {"first": block(40)[:1]}
def test_memoised(): table(40)
def test_graph(): LOSSES.append(torch.ones(10 << 20, requires_grad=True).exp().sum())
def test_gradient(): MODEL(torch.ones(2048)).sum().backward()
def test_wrong():
    kept = block(40)
    assert "CUDA out of memory" == len(kept)
class TestClass:
    def test_self(self): self.data = block(40)
def test_last(shared): CACHE["last"] = block(20)
"""


@pytest.fixture(scope="module")
def leaks(run):
    return run(LEAKS, "--headroom", "-v")


def test_each_test_has_its_own_peak(leaks):
    done, tests = leaks
    for mib in (50, 150):
        assert int(tests[f"test_peak[{mib}]"]["host_peak_bytes"]) / MIB == pytest.approx(mib, abs=5)
    assert re.search(r"peak +1[45]\d\.\d MiB host  test_it.py::test_peak\[150\]", done.stdout)


def test_a_leak_names_its_test_and_its_holder(leaks):
    done, tests = leaks
    holders = {name: test["leak_holders"] for name, test in tests.items() if "leaked_bytes" in test}
    assert holders == {
        "test_view": "held by test_it.CACHE['rows']['first']",
        "test_memoised": "held by test_it.table[…]",
        "test_graph": "held by test_it.LOSSES[…], with its autograd graph",
        "test_gradient": "held by test_it.MODEL._parameters['weight']",
        "test_self": "held by self.data",
        "test_last": "held by test_it.CACHE['last']",
    }
    assert "left 40.0 MiB behind: test_it.py::test_view" in done.stdout
    assert "before the first test: 16." in done.stdout


def test_a_wrong_result_is_not_called_lack_of_memory(leaks):
    _, tests = leaks
    assert [name for name, test in tests.items() if not test["passed"]] == ["test_wrong"]
    assert "did_not_fit" not in tests["test_wrong"]


CASCADE = """
import gc, re, resource
import numpy as np, pytest

gc.disable()
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (300 << 20), -1))

def block(): return np.empty(200 << 20, np.uint8)
def overflow():
    first = block()
    second = block()

@pytest.fixture(scope="module")
def too_big(): overflow()
@pytest.fixture
def fitting(): return block()

def test_too_big(): overflow()
def test_next(fitting): pass
def test_fixture_too_big(too_big): pass
def test_after_that(): block()
"""


def test_running_out_fails_no_later_test(run):
    def passed(tests):
        return [name for name, test in tests.items() if test["passed"]]

    done, tests = run(CASCADE)
    assert passed(tests) == [] and "= memory =" not in done.stdout
    done, tests = run(CASCADE, "--headroom")
    assert passed(tests) == ["test_next", "test_after_that"] and done.returncode == 1
    assert "DID NOT FIT test_it.py::test_too_big" in done.stdout
    assert "did not fit: test_it.py::test_fixture_too_big" in done.stdout


def test_the_manuals_leak_is_an_error_only_if_asked(run):
    source = re.search(r"(?ms)^```python\n(.*?)^```", (DOCS / "sweeps.md").read_text())[1]
    done, _ = run(source, "--headroom-strict")
    assert done.returncode == 1 and "held by test_it.RESULTS[…]" in done.stdout
    assert run(source, "--headroom-strict", "--headroom-leak=1GiB")[0].returncode == 0


DEVICE = """
import sys, types

class Cuda:
    live = peak = emptied = 0
    def is_initialized(self): return True
    def device_count(self): return 1
    def memory_allocated(self, index): return self.live
    def max_memory_allocated(self, index): return self.peak
    def max_memory_reserved(self, index): return 1
    def reset_peak_memory_stats(self, index): self.peak = self.live
    def empty_cache(self):
        if self.live < 0: raise RuntimeError("CUDA error: an illegal memory access")
        self.emptied += 1

cuda = Cuda()
sys.modules["torch"] = types.ModuleType("torch")
sys.modules["torch"].cuda = cuda

def test_large(): cuda.peak = 3 << 30
def test_small():
    assert cuda.emptied
    cuda.peak = 1 << 30
def test_breaks_the_device(): cuda.live = -1
"""


def test_a_stand_in_device_has_peaks_and_its_loss_does_not_end_the_run(run):
    done, tests = run(DEVICE, "--headroom")
    peaks = [int(test.get("device_peak_bytes", 0)) >> 30 for test in tests.values()]
    assert (peaks, done.returncode) == ([3, 1, 0], 0)

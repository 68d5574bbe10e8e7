import json
import subprocess
import sysconfig
from pathlib import Path

import pytest
from failures import OUT_OF_MEMORY

COMMAND = Path(sysconfig.get_path("scripts"), "gpu-headroom")


def test_it_works_without_torch(python):
    program = """
import sys
sys.modules["torch"] = None
from gpu_headroom import *
print(map_batches(list, [1, 2]), compile_mode("reduce-overhead"), classify(MemoryError()).class_)
"""
    assert python("-c", program).stdout == "[1, 2] reduce-overhead host_oom\n"


def test_it_does_not_import_torch(python):
    python(
        "-c",
        "import sys, gpu_headroom as g; g.map_batches(list, [1]); exit('torch' in sys.modules)",
    )


@pytest.mark.skipif(not COMMAND.exists(), reason="the package is not installed")
def test_the_command_is_the_rust_program(python):
    def run(*arguments, text=""):
        return subprocess.run([COMMAND, *arguments], input=text, capture_output=True, text=True)

    assert json.loads(run("classify", "--json", text=OUT_OF_MEMORY).stdout)["class"] == "device_oom"
    assert run("no-such-command").returncode == 2
    step = f'test "$0" -le 4 && echo "ran $0" || {{ echo "{OUT_OF_MEMORY}" >&2; exit 1; }}'
    assert run("run", "--batch", "8", "--", "sh", "-c", step, "{batch}").stdout == "ran 4\n"

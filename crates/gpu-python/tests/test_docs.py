import doctest
import re
import sys
from pathlib import Path

import pytest

import gpu_headroom.torch  # noqa: F401

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize("page", ["python.md"])
def test_the_manuals_examples_run(page):
    examples = re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / page).read_text())
    assert examples
    for example in examples:
        exec(example, {})


def test_the_docstrings_examples_run():
    modules = [module for name, module in sys.modules.items() if name.startswith("gpu_headroom")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)

"""Where the programs and pages are that tests run."""

import os
import re
from pathlib import Path

TESTS = Path(__file__).parent
BENCHMARKS = TESTS.parent / "benchmarks"
EXAMPLES = TESTS.parents[2] / "examples" / "python"
DOCS = TESTS.parents[2] / "docs"


def importing(*folders):
    """The environment in which a child can import from these too."""
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join([*map(str, folders), *inherited])}


def python_blocks(page):
    """A page's examples, as one program."""
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / page).read_text())
    assert blocks
    return "\n".join(blocks)

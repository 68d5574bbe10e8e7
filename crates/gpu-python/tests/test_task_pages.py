import pytest
from folders import python_blocks


# test_ray.py runs ray.md, in a network of its own.
@pytest.mark.parametrize("page", ["embed.md", "datasets.md", "serve.md"])
def test_the_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(python_blocks(page), {"__name__": "__main__"})

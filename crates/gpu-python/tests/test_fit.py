"""`gpu-headroom fit` on real scripts, which are in `dry_runs`."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "dry_runs"
CHECKED = {"plain": [], "libraries": [], "one_rank": ["--ranks", "4"]}
MIB = 1 << 20


def fit(folder, *arguments, **env):
    command = [sys.executable, "-m", "gpu_headroom", "fit", "--json", "--card", "A100-80GB"]
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "HF_HUB_OFFLINE": "1", **env},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    @functools.cache
    def run(script):
        folder = tmp_path_factory.mktemp(script)
        path = SCRIPTS / f"{script}.py"
        done = fit(folder, "--verbose", *CHECKED[script], "--", sys.executable, path)
        assert not list(folder.iterdir())
        return done, dict(map(json.loads, re.findall("^checked (.*)", done.stderr, re.M)))

    return run


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (script, name)
        for script in CHECKED
        for name in re.findall(r"^def check_(\w+)", (SCRIPTS / f"{script}.py").read_text(), re.M)
    ],
)
def test_within_a_dry_run(checked, script, name):
    done, failures = checked(script)
    assert name in failures, done.stderr
    assert failures[name] is None, failures[name]


def test_a_refusal_stands_even_if_the_script_catches_it(checked):
    done, _ = checked("one_rank")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(r"one_rank.py:\d+: cannot model torch.compile", done.stderr)


def test_guesses_name_what_was_invented(checked):
    guesses = json.dumps(json.loads(checked("plain")[0].stdout)["guesses"])
    for words in (
        "select everything",
        "cuDNN",
        "periodic branch",
        "memory grows",
        "topk",
        "Triton",
    ):
        assert words in guesses


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "out").mkdir()
    for name in ("log.txt", "best.pt", "out/old.txt", "out/metrics.json"):
        (folder / name).write_text("real\n")
    before = contents(folder)
    with socket.create_server(("127.0.0.1", 0)) as tracker:
        port = tracker.getsockname()[1]
        # Unconfined, so that diverting alone must keep the files.
        done = fit(
            folder, "--unconfined", "--", sys.executable, "-u", SCRIPTS / "training.py", port
        )
        tracker.setblocking(False)
        with pytest.raises(BlockingIOError):
            tracker.accept()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), before, contents(folder)


def at(comment):
    lines = (SCRIPTS / "training.py").read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return f"{SCRIPTS / 'training.py'}:{number}"


def test_a_dry_run_spoils_nothing(training):
    _, before, after = training
    assert after == before


def test_the_peak_is_split_by_role_and_line(training):
    lines = {(line["role"], line["at"]): line["bytes"] for line in training[0]["lines"]}
    for role, mib in dict(
        weights=256, gradients=256, optimizer_state=512, activations=1280
    ).items():
        assert lines[role, at(role)] // MIB == mib


def test_what_was_invented_or_not_seen_has_the_users_line(training):
    answer = training[0]
    assert at("guess") in [guess["at"] for guess in answer["guesses"]]
    unseen = {note["at"]: note["what"] for note in answer["unseen"]}
    assert "of 100000" in unseen[at("loop")]
    assert "everything from here on" in unseen[at("fails")] and not answer["complete"]


def test_an_untested_torch_is_refused(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("__version__ = '2.3.1+cu121'")
    (tmp_path / "train.py").touch()
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = fit(tmp_path, "--", sys.executable, "train.py", PYTHONPATH=path)
    assert done.returncode == 2 and "not tested with torch 2.3.1" in done.stderr

"""The benchmark's own reckoning, and that it notices a job going wrong."""

import functools
import json

import pytest
from folders import BENCHMARKS, importing
from real_jobs.families import FAMILIES, draw
from real_jobs.job import Job
from real_jobs.report import Case, Row
from real_jobs.trial import Trial

job = functools.partial(Job, room=100, pieces=1, call_seconds=0, byte_seconds=0)


@pytest.mark.parametrize(
    ("options", "share", "size"),
    [
        ({}, 1, 50),
        ({}, 0.2, 10),
        ({"fixed": 50}, 0.2, 5),
        ({"step": 40}, 0.2, 20),
        ({"warm_up": 80}, 1, 10),
        ({"step": 40}, 1, 40),
        ({"payload": 3}, 1, 20),
        ({"neighbour": 60, "visits": [(100, 200)]}, 1, 20),
        ({"weights": [2] * 299 + [10], "padded": True}, 1, 49),
        ({"weights": [10] + [2] * 299, "padded": True}, 1, 10),
    ],
)
def test_the_best_size_is_the_largest_that_never_fails(options, share, size):
    assert job(**{"weights": [2] * 300, **options}).best_size(share, is_host_memory=True) == size


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_one_job_and_each_of_its_items_fits(family):
    drawn = draw(family, 7, 1)
    assert drawn == draw(family, 7, 1) != draw(family, 8, 1)
    assert all(drawn.need(batch, True) + drawn.neighbour < drawn.room for batch in drawn.batches(1))


def test_wrong_results_and_too_many_calls_do_not_pass():
    trials = {
        "at the bound": Trial(sizes=[1] * 22, results=[0, 1]),
        "past it": Trial(sizes=[1] * 23, results=[0, 1]),
        "swapped": Trial(results=[1, 0]),
        "short": Trial(results=[0]),
    }
    checked = {name: trial.check([0, 1]) for name, trial in trials.items()}
    rows = Row.of(Case("steady", "rlimit", 0), checked, size=1, calls=5, cost=None)
    assert [row.outcome for row in rows] == ["ok", "over", "wrong", "wrong"]


def test_the_best_size_really_fits(python):
    arguments = ["--family=neighbour", "--limit=hidden", "--beside=fixed", "--json"]
    done = python("-m", "real_jobs", *arguments, env=importing(BENCHMARKS), check=False)
    ours, fixed = json.loads(done.stdout)["rows"]
    assert fixed["outcome"] == "ok" and fixed["cost"] == pytest.approx(1)
    assert ours["seconds"], ours["outcome"]

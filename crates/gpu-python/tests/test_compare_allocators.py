"""The bundle's training script, as far as it goes without a GPU."""

from compare_allocators import Run, Training, report, train


def test_training_repeats_exactly_and_a_changed_loss_fails(capsys):
    first, second = (Run(train("cpu", steps=2, longest=16), 0, 0) for _ in range(2))
    assert report(first, second) == 0
    for spoilt in (first.training.losses[1] * 1.01, float("nan")):
        assert report(first, Run(Training([first.training.losses[0], spoilt], [1, 1]), 0, 0)) == 1
        assert "FAILED: the loss of step 1" in capsys.readouterr().out

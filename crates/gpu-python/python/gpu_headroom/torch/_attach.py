"""One line that makes a framework's trainer survive running out of memory."""

from typing import TypeVar

from gpu_headroom.torch._subject import Options

T = TypeVar("T")


def attach(
    trainer: T,
    *,
    allow_batch_norm: bool = False,
    max_size: int | None = None,
    patience: float | None = None,
) -> T:
    """Makes a Hugging Face or Lightning `Trainer` redo in slices any step that runs out of memory.

    The weights, the logged loss and the checkpoints are those of a run with no limit. The options
    are those of `TrainStep`. It returns the trainer.

    Raises:
        ValueError: For a setup whose steps cannot be run again, with the cause.
    """
    options = Options(allow_batch_norm, max_size, patience)
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    if "transformers" in packages and hasattr(trainer, "training_step"):
        from gpu_headroom.torch import _huggingface

        _huggingface.attach(trainer, options)
    elif packages & {"lightning", "pytorch_lightning"} and hasattr(trainer, "fit_loop"):
        from gpu_headroom.torch import _lightning

        _lightning.attach(trainer, options)
    else:
        kind = type(trainer).__name__
        raise TypeError(f"attach takes a Hugging Face or Lightning Trainer, not a {kind}")
    return trainer

"""What particular libraries need. Their trainers evaluate and stop once a loader is cut."""

import functools
import os
from typing import Any

from . import kernels, tensors
from .calls import tensors_in
from .ledger import ledger
from .loaders import Batches
from .loops import Watch
from .patches import Function, around, on_import


def install() -> None:
    on_import("transformers.trainer")(_transformers)
    on_import("transformers.generation.utils")(_beam_search)
    on_import("transformers.integrations.hub_kernels")(_without_hub_kernels)
    on_import("triton.runtime.jit")(_triton)
    on_import("torchvision")(lambda module: kernels.replace_kernels("torchvision"))
    on_import("lightning.pytorch", "pytorch_lightning")(_lightning)


def _transformers(module: Any) -> None:
    class Pace(module.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
            self.epochs = Watch(state.num_train_epochs)
            self.is_cut = False

        def on_step_end(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
            self.is_cut |= Batches.is_last

        def on_epoch_end(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
            if self.is_cut or self.epochs.has_seen_enough():
                _note_stop(state.global_step)
                control.should_training_stop = True
                control.should_evaluate = args.eval_strategy != "no"

    @around(module.Trainer, "train")
    def _train(train: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        trainer.remove_callback(Pace)
        trainer.add_callback(Pace())
        return train(trainer, *args, **kwargs)

    @around(module.Trainer, "init_hf_repo")
    def _keep_off_the_hub(create: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        trainer.args.push_to_hub = False


def _without_hub_kernels(module: Any) -> None:
    """`from_pretrained` would fetch fused kernels for norms and rotations, and call them."""
    if module.is_kernels_available() and module._kernels_enabled():
        os.environ["USE_HUB_KERNELS"] = "NO"

        @on_import("transformers.modeling_utils")
        def _(modeling: Any) -> None:
            @around(modeling.PreTrainedModel, "set_use_kernels")
            def _(use: Function, /, *args: Any, **kwargs: Any) -> Any:
                ledger.guess("the Hub's fused kernels are left out, and might save some memory")
                return use(*args, **kwargs)


def _triton(module: Any) -> None:
    """A Triton kernel allocates nothing: its caller brings every tensor."""

    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        while not hasattr(kernel, "__name__"):
            kernel = kernel.fn
        ledger.guess(f"the Triton kernel {kernel.__name__} is skipped")
        for tensor in tensors_in((*args, *kwargs.values())):
            # Integers that have been written are taken for inputs.
            memory = tensors.memory_of(tensor)
            if memory and (tensors.is_float(tensor.dtype) or memory.shadow is None):
                tensors.forget(tensor)

    module.KernelInterface.__getitem__ = lambda kernel, grid: functools.partial(launch, kernel)


def _beam_search(module: Any) -> None:
    @around(module.GenerationMixin, "_check_early_stop_heuristic")
    def _(check: Function, *args: Any, **kwargs: Any) -> Any:
        """It compares scores, and with invented ones would end the search at the first token."""
        return kwargs["is_early_stop_heuristic_unsatisfied"]


def _lightning(module: Any) -> None:
    class Pace(module.Callback):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, model: Any) -> None:
            self.epochs = Watch(trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None)

        def on_train_batch_end(self, trainer: Any, *rest: Any) -> None:
            if Batches.is_last or (trainer.is_last_batch and self.epochs.has_seen_enough()):
                _note_stop(trainer.global_step)
                # Lightning validates when it is told to stop, unless these put it off.
                trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = 0
                trainer.check_val_every_n_epoch = 1
                trainer.should_stop = True

    @around(module.Trainer, "fit")
    def _(fit: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        trainer.callbacks = [Pace(), *(c for c in trainer.callbacks if not isinstance(c, Pace))]
        return fit(trainer, *args, **kwargs)


def _note_stop(step: int) -> None:
    Watch.cuts += 1
    ledger.miss(f"the training after step {step}")

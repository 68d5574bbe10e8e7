"""`attach` for transformers' `Trainer`, and its subclasses in TRL and sentence-transformers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gpu_headroom.torch._batch import Batch, Weigh
from gpu_headroom.torch._parallel import of_trainer
from gpu_headroom.torch._patches import patched
from gpu_headroom.torch._refusals import refuse, refuse_unrepeatable
from gpu_headroom.torch._report import Record, explain_optimizer
from gpu_headroom.torch._stepper import Stepper
from gpu_headroom.torch._subject import Options, Subject

_TESTED_IN_TRL = ("SFTTrainer", "DPOTrainer", "RewardTrainer")
# Their own code pairs rows, gathers from other ranks and keeps metrics, so it must run just once.
_COUPLINGS = {
    "trl": "TRL's losses and metrics are of the whole batch",
    "sentence_transformers": "its loss may compare the rows of a batch",
}
_COUNTERS = ("_metrics", "_total_train_tokens", "accum_loss_components")
_ADVICE = {
    "training": "set per_device_train_batch_size={size} and take {count} times the "
    "gradient_accumulation_steps",
    "evaluation": "set per_device_eval_batch_size={size}",
}


def attach(trainer: Any, options: Options) -> None:
    _refuse_untested(trainer)
    if isinstance(attached := getattr(trainer.training_step, "__self__", None), _Attachment):
        attached.options = options
        return
    attachment = _Attachment(trainer, options)
    trainer.training_step = attachment.training_step
    trainer.prediction_step = attachment.prediction_step
    for name in ("train", "evaluate", "predict"):
        setattr(trainer, name, attachment.reporting(getattr(trainer, name)))


class _Attachment:
    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self.options = trainer, options
        self._training_step, self._prediction_step = trainer.training_step, trainer.prediction_step
        self._records = {what: Record(what, advice) for what, advice in _ADVICE.items()}
        self._steppers: dict[str, tuple[nn.Module, Stepper]] = {}
        self._is_running = False

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator = self._trainer.accelerator
        backward = accelerator.backward

        def call(rows: Any, weigh: Weigh) -> Any:
            def weighed_backward(loss: Tensor, **options: Any) -> None:
                if (weighed := weigh(loss)) is not None:
                    backward(weighed, **options)

            with patched(accelerator, "backward", weighed_backward):
                return self._training_step(model, rows, *args, **kwargs)

        # The trainer does this too late for a check of BatchNorm, and of dropout, to see it.
        if not model.training:
            model.train()
        stepper = self._stepper("training")
        return stepper.run(Batch.of(inputs), call, accumulates=not accelerator.sync_gradients)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def call(rows: Any, _: Weigh) -> Any:
            return self._prediction_step(model, rows, *args, **kwargs)

        return self._stepper("evaluation").run(Batch.of(inputs), call)

    def reporting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return method(*args, **kwargs)
            try:
                with patched(self, "_is_running", True):
                    return method(*args, **kwargs)
            except Exception as error:
                explain_optimizer(error, self._trainer.model, self._trainer.optimizer)
                raise
            finally:
                self._steppers.clear()
                for record in self._records.values() if self._trainer.args.should_log else ():
                    record.tell()

        return run

    def _stepper(self, what: str) -> Stepper:
        trainer, wrapped = self._trainer, self._trainer.model_wrapped
        if what not in self._steppers or self._steppers[what][0] is not wrapped:
            refuse_unrepeatable(wrapped)
            trains, losses = what == "training", getattr(trainer, "loss", None)
            helpers = [getattr(trainer, "ref_model", None)]
            helpers += losses.values() if isinstance(losses, dict) else [losses]
            subject = Subject(
                trainer.model,
                of_trainer(wrapped, trains, is_in_step=trainer.args.world_size > 1),
                self._records[what],
                trains,
                lambda: trainer.optimizer,
                [helper for helper in helpers if isinstance(helper, nn.Module)],
                [(trainer, name) for name in _COUNTERS if hasattr(trainer, name)],
                next((_COUPLINGS[home] for home in _homes(trainer) if home in _COUPLINGS), None),
            )
            self._steppers[what] = wrapped, Stepper(subject, self.options)
        return self._steppers[what][1]


def _homes(trainer: Any) -> dict[str, str]:
    """For each package among the trainer's classes, the name of its most special one."""
    return {k.__module__.partition(".")[0]: k.__name__ for k in reversed(type(trainer).__mro__)}


def _refuse_untested(trainer: Any) -> None:
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    in_trl = _homes(trainer).get("trl", _TESTED_IN_TRL[0])
    untested = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP under a trainer": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "DataParallel (start one process for each device)": args.n_gpu > 1,
        "tensor, context or sequence parallelism": getattr(parallelism, "non_data_parallel_size", 1)
        > 1,
        "XLA": args.device.type == "xla",
        f"TRL's {in_trl}": in_trl not in _TESTED_IN_TRL,
    }
    for what, is_used in untested.items():
        if is_used:
            raise refuse(what)
    if args.auto_find_batch_size:
        raise refuse("auto_find_batch_size", "it would start again from weights that have moved")
    if any(name in str(args.optim).lower() for name in ("lomo", "layerwise")):
        raise refuse(f"the optimizer {args.optim}", "it changes weights during the backward pass")

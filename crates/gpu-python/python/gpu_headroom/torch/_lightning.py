"""`attach` for Lightning's `Trainer`."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from gpu_headroom._rows import leaves
from gpu_headroom.torch._batch import Batch, Weigh
from gpu_headroom.torch._parallel import Parallel, Unaccompanied, is_by_hand, of_trainer
from gpu_headroom.torch._patches import patched
from gpu_headroom.torch._refusals import refuse, refuse_unrepeatable
from gpu_headroom.torch._report import Record, explain_optimizer
from gpu_headroom.torch._stepper import Stepper
from gpu_headroom.torch._subject import Options, Subject

_TESTED_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")
_EVALUATION_STEPS = ("validation_step", "test_step", "predict_step")
_ADVICE = {
    "training": "load batches of {size} and take {count} times the accumulate_grad_batches",
    "evaluation": "load batches of {size}",
}


def attach(trainer: Any, options: Options) -> None:
    kinds = (kind for kind in type(trainer.strategy).__mro__ if "lightning" in kind.__module__)
    if (strategy := next(kinds).__name__) not in _TESTED_STRATEGIES:
        raise refuse(f"Lightning's {strategy}")
    trainer._run_stage = _Stage(trainer, options)


class _Stage:
    """Takes the place of `Trainer._run_stage`. It can be pickled, to reach a spawned rank."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options

    def __call__(self) -> Any:
        trainer = self._trainer
        run = _Run(trainer, self._options)
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(loop, "_make_closure", partial(run.make_closure, loop)))
            for name in _EVALUATION_STEPS:
                step = partial(run.evaluate, name, getattr(trainer.strategy, name))
                stack.enter_context(patched(trainer.strategy, name, step))
            for record in run.records.values() if trainer.is_global_zero else ():
                stack.callback(record.tell)
            try:
                return type(trainer)._run_stage(trainer)
            except Exception as error:
                optimizer = next(iter(trainer.optimizers), None)
                explain_optimizer(error, trainer.lightning_module, optimizer)
                raise


class _Run:
    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self.records = {what: Record(what, advice) for what, advice in _ADVICE.items()}
        refuse_unrepeatable(trainer.strategy.model)

        def stepper(what: str, parallel: Parallel) -> Stepper:
            subject = Subject(self._module, parallel, self.records[what], what == "training")
            subject.optimizer = lambda: next(iter(trainer.optimizers), None)
            return Stepper(subject, options)

        # Ranks may evaluate different numbers of batches, so each does that by itself.
        self._evaluation = stepper("evaluation", Unaccompanied())
        if trainer.state.fn == "fit":
            if not self._module.automatic_optimization:
                raise refuse("manual optimization", "its step moves weights; use TrainStep in it")
            self._training = stepper("training", of_trainer(trainer.strategy.model))

    def make_closure(self, loop: Any, kwargs: dict[str, Any], optimizer: Any, index: int) -> Any:
        """Lightning's own closure, whose forward and backward passes are now one step."""
        closure = importlib.import_module(type(loop).__module__).Closure
        return closure(partial(self._train, loop, kwargs, optimizer, index))

    def _train(self, loop: Any, kwargs: dict[str, Any], optimizer: Any, index: int) -> Any:
        module, strategy = self._module, self._trainer.strategy
        backward, name = loop._make_backward_fn(optimizer), next(iter(kwargs))
        zero_grads = list(filter(None, [loop._make_zero_grad_fn(index, optimizer)]))
        effects, (batch, as_given) = _Effects(module, "training_step"), _batch(kwargs[name])
        if zero_grads:
            self._training.begin_accumulating()

        def call(rows: Any, weigh: Weigh) -> Any:
            with contextlib.ExitStack() as stack:
                # A wrapper that fails leaves `forward` redirected to the step.
                stack.enter_context(patched(module, "forward", module.forward))
                if is_by_hand(strategy.model):
                    stack.enter_context(patched(strategy, "_model", module))
                held = stack.enter_context(effects.held_back())
                result = loop._training_step({**kwargs, name: as_given(rows)})
            if result.closure_loss is not None and (loss := weigh(result.closure_loss)) is not None:
                while zero_grads:
                    zero_grads.pop()()
                if backward is not None:
                    backward(loss)
            return result.loss, result.extra, held

        # `on_after_backward` is for the whole batch's gradient.
        plugin, accumulates = strategy.precision_plugin, self._trainer.fit_loop._should_accumulate()
        with patched(plugin, "post_backward", lambda loss, _: loss.detach()):
            loss, extra, held = self._training.run(batch, call, accumulates=accumulates)
        effects.commit(held)
        while zero_grads:
            zero_grads.pop()()
        if loss is not None:
            plugin.post_backward(loss, module)
        return loop.output_result_cls(loss, extra=extra)

    def evaluate(self, name: str, through_strategy: Callable[..., Any], *arguments: Any) -> Any:
        step = getattr(self._module, name)

        def sliced(given: Any, *rest: Any) -> Any:
            effects, (batch, as_given) = _Effects(self._module, name), _batch(given)

            def call(rows: Any, _: Weigh) -> Any:
                with effects.held_back() as held:
                    return step(as_given(rows), *rest), held

            returned, held = self._evaluation.run(batch, call)
            effects.commit(held)
            return returned

        with patched(self._module, name, sliced):
            return through_strategy(*arguments)


def _batch(given: Any) -> tuple[Batch, Callable[[Any], Any]]:
    """The batch, and what gives its rows the form that they came in."""
    if isinstance(given, Iterator):
        raise refuse("a step that takes dataloader_iter", "it could not have its batch again")
    # A DataLoader gives a list of columns.
    if isinstance(given, list) and not isinstance(next(iter(given), None), str):
        return Batch.of(tuple(given)), list
    return Batch.of(given), lambda rows: rows


class _Effects:
    """What a step logs or appends to the module's lists. It counts once, for the whole batch."""

    def __init__(self, module: Any, hook: str) -> None:
        self._module, self._hook = module, hook
        self._logs: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []

    @contextlib.contextmanager
    def held_back(self) -> Iterator[dict[str, Any]]:
        module, held = self._module, dict[str, Any]()
        lists = {name: len(value) for name, value in vars(module).items() if type(value) is list}
        log, hook_before = module.log, module._current_fx_name
        self._logs = []

        def hold(name: str, value: Any, *args: Any, **options: Any) -> None:
            if module._current_fx_name != self._hook:
                log(name, value, *args, **options)
                return
            is_boxed = isinstance(value, Tensor) and value.numel() == 1
            # A metric keeps its value for this batch, which is logged if the step's is.
            is_shown = options.get("on_step", module.training)
            of_batch = getattr(value, "_forward_cache", None) if is_shown else None
            entry = (
                value.squeeze() if is_boxed else value,
                options.pop("batch_size", None),
                of_batch,
            )
            held[f"log {len(self._logs)}"] = entry
            self._logs.append((name, args, options))

        try:
            with patched(module, "log", hold):
                yield held
        finally:
            module._current_fx_name = hook_before
            for name, length in lists.items():
                items = getattr(module, name)
                if any(isinstance(leaf, Tensor | float) for leaf in leaves(items[length:])):
                    held[f"list {name}"] = tuple(items[length:])
                    del items[length:]

    def commit(self, held: dict[str, Any]) -> None:
        with patched(self._module, "_current_fx_name", self._hook):
            for index, (name, args, options) in enumerate(self._logs):
                value, batch_size, of_batch = held.pop(f"log {index}")
                if of_batch is not None:
                    value._forward_cache = of_batch
                sized = {} if batch_size is None else {"batch_size": batch_size}
                self._module.log(name, value, *args, **options, **sized)
        for key, items in held.items():
            getattr(self._module, key.removeprefix("list ")).extend(items)

"""Sets the stage, runs the script, and writes down how it went."""

import importlib.util
import json
import os
import random
import signal
import sys
import traceback
from typing import NoReturn

from . import patches, sites
from .ledger import Refused, ledger
from .plan import Plan

TESTED_TORCH = "2.16"

_DRIVER_WORDS = ("NVIDIA driver", "CUDA driver", "CUDA error", "CUDA GPUs", "libcuda.so")


def main() -> NoReturn:
    plan, arguments = Plan.parse(sys.argv[1]), sys.argv[2:]
    if arguments[0] != "-m" and not os.path.isfile(arguments[0]):
        _end(plan, failed=f"there is no script {arguments[0]}")
    # Torch would replace some kernels with ones that it compiles for the card.
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"
    if reason := _why_torch_is_unfit():
        _end(plan, refused=reason)
    _install(plan)
    from . import script

    def time_out(*arguments: object) -> NoReturn:
        _stop(plan, f"the script was stopped after {plan.seconds:g} s (--timeout)", sites.current())

    signal.signal(signal.SIGALRM, time_out)
    signal.setitimer(signal.ITIMER_REAL, plan.seconds)
    process = os.getpid()
    try:
        script.run(arguments)
    except KeyboardInterrupt:
        os._exit(130)
    except BaseException as error:
        if os.getpid() != process:
            raise
        if not (isinstance(error, SystemExit) and not error.code):
            _fail(plan, error)
    _end(plan)


def _why_torch_is_unfit() -> str | None:
    if not importlib.util.find_spec("torch"):
        return f"{sys.executable} has no torch"
    import torch

    version = torch.__version__
    if not version.startswith(f"{TESTED_TORCH}."):
        return f"a dry run needs torch {TESTED_TORCH}, and was not tested with torch {version}"
    if not torch.version.cuda:
        return f"a dry run needs torch's CUDA build, which runs with no GPU, and not {version}"
    return None


def _install(plan: Plan) -> None:
    import torch

    from . import (
        attention,
        files,
        host,
        kernels,
        libraries,
        loaders,
        outside,
        ranks,
        refusals,
        runtime,
        steps,
        tensors,
        weights,
    )

    patches.watch_imports()
    runtime.install(plan)
    for part in (tensors, kernels, host, attention, refusals, steps, loaders, libraries, weights):
        part.install()
    ranks.install(plan.ranks)
    files.install(plan.scratch)
    outside.install(plan)
    # So that the runs of a search shuffle alike.
    random.seed(0)
    torch.manual_seed(0)


def _fail(plan: Plan, error: BaseException) -> NoReturn:
    from .loops import Watch
    from .refusals import OWN_KERNELS
    from .steps import Repeating

    frames = list(traceback.walk_tb(error.__traceback__))
    own = [sites.of(*at) for at in frames if sites.is_users(at[0].f_code.co_filename)]
    site = own[-1] if own else sites.current()
    if isinstance(error, Repeating):
        _stop(plan, "the peak kept repeating, in a loop that cannot be cut short", site)
    if not isinstance(error, Refused):
        traceback.print_exception(error)
    cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    if package := next(filter(OWN_KERNELS.__contains__, packages), None):
        _end(plan, refused=f"{site}: cannot model the kernels of {package} ({cause})")
    if any(words in cause for words in _DRIVER_WORDS):
        callee = frames[-1][0].f_code.co_name
        _end(plan, refused=f"{site}: cannot model a call of the driver in {callee} ({cause})")
    # Then the dry run itself is the likely cause, not the script.
    if Watch.cuts or isinstance(error, PermissionError) or "Permission denied" in cause:
        _stop(plan, f"the script ended with {cause}", site)
    hint = ", after values were invented" if ledger.guesses else ""
    _end(plan, failed=f"{site}: the script failed{hint}: {cause}")


def _stop(plan: Plan, why: str, site: sites.Site) -> NoReturn:
    """Answers for the script so far, if it has come as far as a whole step."""
    from .steps import steps

    if not (steps.updates if steps.has_optimizer else ledger.passes):
        _end(plan, failed=f"{site}: before its first step, {why}")
    ledger.is_complete = False
    ledger.unseen = {(str(site), f"everything from here on: {why}"): None, **ledger.unseen}
    _end(plan)


def _end(plan: Plan, **problem: str) -> NoReturn:
    """Leaves at once: threads and exit handlers have nothing real to finish."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    if ledger.refusal:
        problem = {"refused": ledger.refusal}
    elif not problem and not ledger.blocks:
        problem = {"failed": "the script put nothing on the card, in this process"}
    with open(plan.outcome, "w") as file:
        if problem:
            json.dump(problem, file)
        else:
            file.write('{"recorded":')
            ledger.write(file)
            file.write("}")
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        if not stream.closed:
            stream.flush()
    os._exit(0)

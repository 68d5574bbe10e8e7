"""Keeps invented values from trackers, servers and other programs, and out of shared caches."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from . import sites
from .ledger import ledger
from .patches import Function, around, on_import
from .plan import Plan

_TRACKERS_OFF = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "WANDB_MODE": "disabled",
}
_DOWNLOADERS = ("datasets.", "huggingface_hub.", "tiktoken.", "torch.hub", "torchvision.datasets.")


def install(plan: Plan) -> None:
    os.environ.update(
        _TRACKERS_OFF,
        HF_HUB_DISABLE_XET="1",
        HF_MODULES_CACHE=os.path.join(plan.downloads, "modules"),
        MLFLOW_TRACKING_URI=f"sqlite:///{plan.scratch}/mlflow.db",
    )
    for name in ("connect", "connect_ex", "sendto"):
        around(socket.socket, name)(_only_to_download)
    around(subprocess.Popen, "__init__")(_only_before_the_first_pass)
    around(os, "system")(_only_before_the_first_pass)

    @on_import("huggingface_hub.utils._http")
    def _hub_requests(module: Any) -> None:
        @around(module, "hf_request_event_hook")
        def _(hook: Function, request: Any) -> Any:
            if request.method not in ("GET", "HEAD") and "/paths-info/" not in request.url.path:
                raise PermissionError("a dry run uploads nothing")
            return hook(request)

    @on_import("huggingface_hub.constants")
    def _hub_cache(module: Any) -> None:
        module.HF_HUB_CACHE = _mirror(module.HF_HUB_CACHE, os.path.join(plan.downloads, "hub"))

    @on_import("datasets.config")
    def _datasets_cache(module: Any) -> None:
        # A later run would take the results of `map` from here, and skip the model.
        real, copy = str(module.HF_DATASETS_CACHE), os.path.join(plan.scratch, "datasets")
        _mirror(real, copy)
        for name, value in list(vars(module).items()):
            if isinstance(value, Path) and value.is_relative_to(real):
                setattr(module, name, copy / value.relative_to(real))


def _only_to_download(call: Function, connection: socket.socket, *args: Any) -> Any:
    address = args[-1]
    is_ours = isinstance(address, str) and address.startswith(tempfile.gettempdir())
    if not is_ours and not any(name.startswith(_DOWNLOADERS) for name in sites.calling_modules()):
        ledger.miss("a connection, which was refused")
        raise PermissionError(f"a dry run makes no connection to {address}")
    return call(connection, *args)


def _only_before_the_first_pass(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Until then no value is invented. Libraries start programs only to probe the machine."""
    if ledger.passes and sites.is_called_by_user(through=("os", "subprocess")):
        ledger.miss("another program, which was not started")
        raise PermissionError("a dry run starts no program once it has invented values")
    return call(*args, **kwargs)


def _mirror(real: str, copy: str) -> str:
    """Links to a cache's files from a folder that can be added to, even by native code."""
    if os.path.isdir(real) and not os.path.exists(copy):
        locks = shutil.ignore_patterns("*.lock", ".locks", "*.incomplete")
        shutil.copytree(real, copy, symlinks=True, ignore=locks, copy_function=_link_or_copy)
    return copy


def _link_or_copy(real: str, copy: str) -> None:
    # Small files, such as a branch's commit, get written again.
    if os.path.getsize(real) < 4096:
        shutil.copyfile(real, copy)
    else:
        os.symlink(os.path.abspath(real), copy)

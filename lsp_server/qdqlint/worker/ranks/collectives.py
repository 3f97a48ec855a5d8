"""The script's own use of `torch.distributed`. Every use of its private names is here."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from qdqlint.worker.capture.patching import observe, when_imported
from qdqlint.worker.capture.usercode import is_user_file, main_thread_frame, user_location
from qdqlint.worker.ranks.store import CollectiveCounts

_C10D = "torch.distributed.distributed_c10d"
_DISTRIBUTED_FOLDERS = (os.path.join("torch", "distributed", ""), os.path.join("torch", "nn", "parallel", ""))
_BOUND_TO_A_GROUP = ("process_group", "reducer", "logger", "device_mesh")


def current_counts() -> CollectiveCounts:
    world = getattr(sys.modules.get(_C10D), "_world", None)
    if world is None:
        return CollectiveCounts()
    counts = {"groups made": world.group_count}
    for group, name in list(world.pg_names.items()):
        try:
            counts[name] = group._get_sequence_number_for_group()
        except RuntimeError:  # This backend does not count.
            continue
    frame = main_thread_frame()
    is_waiting = frame and any(folder in frame.f_code.co_filename for folder in _DISTRIBUTED_FOLDERS)
    return CollectiveCounts(counts, user_location(frame) if is_waiting else None)


def after_joining(callback: Callable[[], None]) -> None:
    when_imported(_C10D, lambda c10d: observe(c10d, "init_process_group", lambda *_, **__: callback()))


def after_next_collective(callback: Callable[[], None]) -> None:
    """Calls back once control is in the user's code again."""
    before = current_counts().counts

    def on_event(frame: FrameType, event: str, argument: object) -> None:
        caller = frame.f_back if event == "return" else frame if event == "c_return" else None
        if caller and is_user_file(caller.f_code.co_filename) and current_counts().counts != before:
            forget_next_collective()
            callback()

    sys.setprofile(on_event)


def forget_next_collective() -> None:
    sys.setprofile(None)


@contextlib.contextmanager
def local_wrappers() -> Iterator[None]:
    """DistributedDataParallel talks to the other ranks when it is called, and needs a group to be copied.

    Our passes differ in number from rank to rank, and may come after the group is destroyed.
    """
    from torch.nn.parallel import DistributedDataParallel

    local = {"forward": _forward, "__getstate__": _get_state, "__setstate__": _set_state}
    real = {name: getattr(DistributedDataParallel, name) for name in local}
    try:
        for name, method in local.items():
            setattr(DistributedDataParallel, name, method)
        yield
    finally:
        for name, method in real.items():
            setattr(DistributedDataParallel, name, method)


def _forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        import torch
        from torch.utils._pytree import tree_map_only

        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _get_state(wrapper: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(wrapper).items() if name not in _BOUND_TO_A_GROUP}


def _set_state(wrapper: Any, state: dict[str, Any]) -> None:
    vars(wrapper).update(state)

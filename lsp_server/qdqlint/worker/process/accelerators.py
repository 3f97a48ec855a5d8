"""A forked child cannot use an accelerator whose driver its parent has started.

`torch.cuda.is_available()` starts it while `is_initialized()` stays false, and importing torchao calls it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import warnings
from collections.abc import Iterator
from os import _exit
from types import ModuleType

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_CUDA_SUCCESS = 0


@contextlib.contextmanager
def without_starting_the_driver() -> Iterator[None]:
    """In the block, torch counts GPUs through their management library, where it can."""
    before = os.environ.get(_ASK_NVML)
    os.environ[_ASK_NVML] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_ASK_NVML, None)
        else:
            os.environ[_ASK_NVML] = before


def would_be_lost_in_a_fork() -> bool:
    torch = sys.modules.get("torch")
    return _has_cuda_started() or (torch is not None and _does_torch_refuse_a_fork(torch))


def _has_cuda_started() -> bool:
    """Whichever library started it. Until then, the driver refuses to count its devices."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:  # Nothing has loaded it.
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)


def _does_torch_refuse_a_fork(torch: ModuleType) -> bool:
    """Only a forked child can tell. One that fails to answer counts as refused."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    is_refused = True
    try:
        warnings.simplefilter("ignore")
        modules = [each for each in list(vars(torch).values()) if isinstance(each, ModuleType)]
        devices = [each for each in modules if "_is_in_bad_fork" in vars(each)]
        # torch marks the fork also where it looked for a device and found none, and then nothing is lost.
        is_refused = any(each._is_in_bad_fork() and each.is_available() for each in devices)
    finally:
        _exit(is_refused)

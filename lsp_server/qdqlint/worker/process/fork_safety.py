"""What a library may start on import, and a forked child cannot use: accelerators and thread pools."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from qdqlint.worker.capture.patching import when_imported, wrap
from qdqlint.worker.process import host

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_CUDA_SUCCESS = 0
_OMP_PAUSE_SOFT = 1


@contextlib.contextmanager
def without_starting_the_driver() -> Iterator[None]:
    """In the block, torch counts GPUs through their management library, where it can.

    Else `torch.cuda.is_available()` starts the driver, and importing torchao calls it.
    """
    before = os.environ.get(_ASK_NVML)
    os.environ[_ASK_NVML] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_ASK_NVML, None)
        else:
            os.environ[_ASK_NVML] = before


def would_lose_an_accelerator() -> bool:
    return _has_cuda_started() or ("torch" in sys.modules and not host.succeeds_in_a_fork(_check_devices))


def _has_cuda_started() -> bool:
    """Whichever library started it. Until then, the driver refuses to count its devices."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:  # Nothing has loaded it.
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)


def _check_devices() -> None:
    """Only a forked child can tell whether torch refuses it a device."""
    warnings.simplefilter("ignore")
    modules = [each for each in list(vars(sys.modules["torch"]).values()) if isinstance(each, ModuleType)]
    for device in (each for each in modules if "_is_in_bad_fork" in vars(each)):
        # torch marks the fork also where it looked for a device and found none, and then nothing is lost.
        if device._is_in_bad_fork() and device.is_available():
            raise RuntimeError(f"{device.__name__} was started before the fork")


class ThreadPools:
    """Takes torch's thread pools through a fork. Make it before the libraries are imported."""

    def __init__(self) -> None:
        self._is_sized = False
        when_imported("torch", lambda torch: wrap(torch, "set_num_threads", self._sizing))

    def _sizing(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_sized = True
        return real(*args, **kwargs)

    def before_fork(self) -> None:
        """Else the fork's first parallel op would wait for ever for OpenMP's threads."""
        if "torch" in sys.modules and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
            pause(_OMP_PAUSE_SOFT)

    def after_fork(self) -> None:
        """The first thread to ask makes the pool anew. Autograd's ask all at once, and the losers abort."""
        if self._is_sized:
            torch = sys.modules["torch"]
            torch.set_num_threads(torch.get_num_threads())

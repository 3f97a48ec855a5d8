"""The ExecuTorch runtime. Only for a child process: it may crash, and loading it registers operators."""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qdqlint.worker.backends import nodes
from qdqlint.worker.backends.isolation import UnavailableError
from qdqlint.worker.backends.program import Leaves

NAME = "the ExecuTorch runtime"


def external_data(serialized: Any) -> dict[str, bytes]:
    """The `.ptd` files of an `ExecutorchProgramManager`."""
    files = getattr(serialized, "_tensor_data", None) or {}
    return {f"{name.removesuffix('.ptd')}.ptd": bytes(data) for name, data in files.items()}


def load(
    pte: bytes,
    method: str,
    inputs: Sequence[Node],
    backends: Iterable[str],
    data: Mapping[str, bytes],
    keeps_layout: bool = False,
) -> Callable[[Leaves], Leaves]:
    """Unless it `keeps_layout`, the inputs are laid out as they were exported."""
    try:
        runtime = importlib.import_module("executorch.runtime").Runtime.get()
        importlib.import_module("executorch.kernels.quantized")
    except ImportError as error:
        raise UnavailableError(f"This executorch comes without its runtime: {error}") from None
    if missing := set(backends) - set(runtime.backend_registry.registered_backend_names):
        raise UnavailableError(f"This ExecuTorch runtime was built without {', '.join(sorted(missing))}.")
    if len(data) > 1:
        raise UnavailableError(
            "ExecuTorch's Python runtime takes one .ptd file, and this program has several."
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "data.ptd") if data else None
        if path:
            Path(path).write_bytes(*data.values())
        program = runtime.load_program(pte, **{"data_path": path} if path else {})
        loaded = program.load_method(method)

    # The default keeps the program alive, which its method does not.
    def execute(leaves: Leaves, program: Any = program) -> Leaves:
        if not keeps_layout:
            leaves = [laid_out(leaf, node) for leaf, node in zip(leaves, inputs, strict=True)]
        outputs = loaded.execute(leaves)
        return [output.clone() if isinstance(output, Tensor) else output for output in outputs]

    return execute


def laid_out(value: Any, like: Node) -> Any:
    """Native code reads memory in the order that the program was exported with."""
    return value.detach().clone(memory_format=layout_of(like, value)) if isinstance(value, Tensor) else value


def layout_of(node: Node, value: Tensor) -> torch.memory_format:
    """The one in which the program takes `value` at that input."""
    is_channels_last = value.dim() == 4 and any(
        tuple(fake.dim_order()) == (0, 2, 3, 1) for fake in nodes.tensors_of(node)
    )
    return torch.channels_last if is_channels_last else torch.contiguous_format

"""Says what a kernel's complaint about quantized tensors means: a stub or a `FloatFunctional` is missing."""

from __future__ import annotations

import dis
import os
import re
import traceback
from types import FrameType, TracebackType

from torch import Tensor, nn

from qdqlint.worker.capture.usercode import is_user_file
from qdqlint.worker.flows.native.kernels import is_dynamic, takes_quantized

_ABOUT_QUANTIZED = re.compile(
    r"Quantized(CPU|CUDA)|quantized (tensor|number)|\bqu?int(8|32)\b", re.IGNORECASE
)
_OPERATORS = {"BINARY_ADD": "+", "INPLACE_ADD": "+=", "BINARY_MULTIPLY": "*", "INPLACE_MULTIPLY": "*="}
_METHODS = {"+": "add", "*": "mul", "@": "matmul"}
_ATEN = re.compile(r"'aten::(add|mul|matmul|bmm)\b")


def explain(error: BaseException) -> str | None:
    if not isinstance(error, RuntimeError | AssertionError) or not error.__traceback__:
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    forwards = (frame for frame in frames if frame.f_code.co_name == "forward")
    running = [frame for frame in forwards if isinstance(frame.f_locals.get("self"), nn.Module)]
    if running and (mistake := _wrong_input(running[0].f_locals["self"], running[-1], str(error))):
        return mistake
    # What torch's quantization code raises itself, such as an observer's complaint, is about no bare op.
    is_torchs_own = "quantization" in _package(frames[-1]) or any("quantized" in _package(x) for x in frames)
    if _ABOUT_QUANTIZED.search(str(error)) and not is_torchs_own:
        return _bare_op(error.__traceback__, str(error))
    return None


def _package(frame: FrameType) -> list[str]:
    name = str(frame.f_globals.get("__name__"))
    return name.split(".") if name.startswith("torch.") else []


def _wrong_input(root: nn.Module, frame: FrameType, message: str) -> str | None:
    module, code = frame.f_locals["self"], frame.f_code
    name = next((name for name, each in root.named_modules() if each is module), "") or type(module).__name__
    arguments = [frame.f_locals.get(each) for each in code.co_varnames[1 : code.co_argcount]]
    is_quantized = [each.is_quantized for each in arguments if isinstance(each, Tensor)]
    if takes_quantized(module) and is_quantized[:1] == [False]:
        return (
            f"{name} is quantized, but gets a float tensor. Pass its input through a QuantStub, "
            "or set its qconfig to None to keep it in float."
        )
    names_a_dtype = _ABOUT_QUANTIZED.search(message)
    if _package(frame) and not takes_quantized(module) and any(is_quantized) and names_a_dtype:
        how = "quantizes its own input" if is_dynamic(module) else "runs in float"
        return f"{name} {how}, but gets a quantized tensor. Pass its input through a DeQuantStub."
    if "'quantized::" in message and "'CPU' backend" in message:
        return (
            "an operand of this quantized op is a float tensor. Pass it through a QuantStub, "
            "or dequantize the others and use a plain op."
        )
    return None


def _bare_op(first: TracebackType, message: str) -> str:
    last, entry = first, first.tb_next
    while entry:  # To the innermost frame outside torch.
        last, entry = last if _package(entry.tb_frame) else entry, entry.tb_next
    code = last.tb_frame.f_code
    instruction = next(each for each in dis.get_instructions(code) if each.offset >= last.tb_lasti)
    symbol = instruction.argrepr if instruction.opname == "BINARY_OP" else _OPERATORS.get(instruction.opname)
    aten = _ATEN.search(message)
    method = _METHODS.get(symbol.rstrip("=")) if symbol else aten and aten[1].replace("bmm", "matmul")
    what = f"`{symbol}`" if symbol else "this op"
    if not is_user_file(code.co_filename):
        what = f"{what.replace('this', 'the')} at {os.path.basename(code.co_filename)}:{last.tb_lineno}"
    if method and code.co_name != "<module>":
        return (
            f"{what} does not work on quantized tensors. Give the module a "
            f"torch.ao.nn.quantized.FloatFunctional() and call its `{method}`, "
            "or pass the operands through a DeQuantStub."
        )
    return f"{what} does not work on quantized tensors. Pass them through a DeQuantStub first."

"""Where a file seems to quantize, for the lens that starts its first run."""

from __future__ import annotations

import ast

from qdqlint.source.ranges import unaliased_callee
from qdqlint.source.text import Source

_UNMISTAKABLE = {
    *("convert_pt2e", "convert_fx", "convert_to_reference_fx", "_convert_to_reference_decomposed_fx"),
    *("quantize_", "quantize_dynamic", "quantize_qat", "TorchAoConfig"),
    *("oneshot", "BitsAndBytesConfig", "Linear4bit", "LinearNF4", "LinearFP4", "Linear8bitLt"),
}
_COMMON_WORDS = {"convert": "quantization", "quantize": "quantization", "compare": "qdqlint"}
"""These count only where they come from a module whose name ends so."""


def conversion_lines(source: Source | None) -> list[int]:
    if source is None or not any(name in source.text for name in (*_UNMISTAKABLE, *_COMMON_WORDS)):
        return []

    def converts(call: ast.Call) -> bool:
        name = unaliased_callee(source, call)
        if name not in _COMMON_WORDS:
            return name in _UNMISTAKABLE
        first, dot, rest = ast.unparse(call.func).partition(".")
        return f"{source.imported.get(first, first)}{dot}{rest}".endswith(f"{_COMMON_WORDS[name]}.{name}")

    return sorted({call.lineno for call in source.calls_by_end.values() if converts(call)})

"""Writes fixes into a call of `squeeze.compress`."""

from qdqlint.fixes.code import Code
from qdqlint.fixes.dialects.arguments import update_arguments
from qdqlint.rules.fix_types import Parameter

SCHEME, IGNORE, SCHEMES = (
    Parameter("compress", i, name) for i, name in enumerate(["scheme", "ignore", "schemes"], 1)
)


def is_whole_config(key, conversion):
    return True


def write(change):
    schemes = {layer.module: Code(f'"{keys[-1]}"') for layer, keys in change.swaps if keys[-1] != "float"}
    ignore = [layer.module for layer, keys in change.swaps if keys[-1] == "float"]
    scheme = Code(f'"{change.everywhere[-1]}"') if change.everywhere else None
    update_arguments(change, {SCHEME: scheme, IGNORE: ignore, SCHEMES: schemes})

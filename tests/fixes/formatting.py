"""Writes a script again as someone else might have typed it, with the same syntax tree."""

import ast
import io
import itertools
import tokenize

NEWLINES = (["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"])


def tokens_of(text, kind=None):
    tokens = tokenize.generate_tokens(io.StringIO(text, newline=None).readline)
    return [token for token in tokens if kind in (None, token.type)]


def reformatted(text, rng, quote, newlines):
    """`text` is ASCII, and has double quotes and no comments."""
    unit, wildness = rng.choice(["    ", "  ", "\t"]), rng.choice([0.05, 0.2, 0.5])
    comments = (f"# é🙂 ({n}, 'it's\"]" for n in itertools.count())
    out, level, depth, previous = [], 0, 0, None
    for token in tokens_of(_with_brackets(text, rng, wildness / 2)):
        is_wild = rng.random() < wildness
        if token.type in (tokenize.INDENT, tokenize.DEDENT):
            level += 1 if token.type == tokenize.INDENT else -1
        elif token.type == tokenize.NEWLINE:
            out.append(rng.choice([" ", f"  {next(comments)}"]) * is_wild + "\n")
            previous = None
        elif token.string.strip():
            if previous is None:
                above = rng.choice(["\n", "\f\n", "\f", f"{unit * level}{next(comments)}\n"])
                gap = above * is_wild + unit * level
            elif is_wild:
                breaks = ["\n", f"\n{unit * (level + 1)}", f"  {next(comments)}\n{unit}"] * bool(depth)
                gap = rng.choice([" ", "\t", f" \\\n{unit}", *breaks])
            else:
                gap = " " * (token.start != previous.end)
            depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
            out += [gap, token.string.replace('"', quote) if "\n" not in token.string else token.string]
            previous = token
    *lines, last = "".join(out).removesuffix(rng.choice(["", "\n"])).split("\n")
    result = "".join(line + rng.choice(newlines) for line in lines) + last
    assert ast.dump(ast.parse(result)) == ast.dump(ast.parse(text))
    return result


def _with_brackets(text, rng, chance):
    """And with commas after last items."""
    starts = [0, *itertools.accumulate(map(len, text.splitlines(keepends=True)))]
    marks = []
    for node in ast.walk(ast.parse(text)):
        if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        start, end = (
            starts[node.lineno - 1] + node.col_offset,
            starts[node.end_lineno - 1] + node.end_col_offset,
        )
        if rng.random() < chance:
            marks += [(start, 0, "("), (end, 0, ")")]
        has_items = isinstance(node, ast.Call | ast.List | ast.Dict) and text[end - 2] not in "([{"
        if has_items and rng.random() < 2 * chance:
            marks.append((end - 1, 1, ","))
    for offset, _, mark in sorted(marks, reverse=True):
        text = text[:offset] + mark + text[offset:]
    return text

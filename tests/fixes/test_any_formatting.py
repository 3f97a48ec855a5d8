"""Each dialect, on configs in every layout and on layers of every name."""

import ast
import random
import re
import tokenize
from itertools import pairwise

import pytest

from qdqlint.fixes.builder import NotEditableError
from qdqlint.rules.fix_types import SetConfig
from tests.files.names import ODD_NAMES
from tests.fixes.dialects import CONFIGS, edit_of
from tests.fixes.formatting import NEWLINES, reformatted, tokens_of

ROUNDS = 30


def fixes_for(config):
    fixes = [SetConfig(0, {name: (key,)}) for name in ("conv", "head") for key in config.keys]
    fixes.append(SetConfig(0, {"conv": ("float",), "head": config.keys[:1]}))
    if config.override[0] == "global":
        fixes += [SetConfig(0, everywhere=(key,)) for key in config.keys if key != "float"]
        fixes.append(SetConfig(0, {"head": ("float",)}, config.keys[:1]))
    return fixes


def strings(text, kind):
    return sorted(token.string for token in tokens_of(text, kind))


@pytest.mark.parametrize("name", CONFIGS)
def test_formatting_changes_nothing_about_an_edit_and_survives_it(name):
    config = CONFIGS[name]
    fixes = [(fix, edit_of(config, config.text, fix).after) for fix in fixes_for(config)]
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        (fix, plain), quote, newlines = fixes[seed % len(fixes)], rng.choice("'\""), rng.choice(NEWLINES)
        text = reformatted(config.text, rng, quote, newlines)
        edit = edit_of(config, text, fix)
        after, story = edit.after, f"seed {seed}, {fix}\n{text}\n=====\n{edit.after}"

        assert all(one.span.end <= other.span.start for one, other in pairwise(edit.edits)), story
        assert ast.dump(ast.parse(after, story)) == ast.dump(ast.parse(plain)), story
        assert strings(after, tokenize.COMMENT) == strings(text, tokenize.COMMENT), story
        assert set(re.findall(r"\r\n|\r|\n", after)) <= (set(re.findall(r"\r\n|\r|\n", text)) or {"\n"}), (
            story
        )
        assert (after[-1] in "\r\n") == (text[-1] in "\r\n"), story
        own = {*re.findall(r'"(\w+)"', config.text), *fix.layers}
        assert {each[0] for each in strings(after, tokenize.STRING) if each[1:-1] in own} <= {quote}, story


@pytest.mark.parametrize("name", CONFIGS)
def test_an_odd_layer_name_is_a_string_and_nothing_else(name):
    config = CONFIGS[name]

    def tree(layer, key):
        after = edit_of(config, config.text, SetConfig(0, {layer: (key,)}), (layer, "last")).after
        assert after.isascii()
        nodes = list(ast.walk(ast.parse(after)))
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str]
        assert layer + ".weight" * (name == "transformers") in texts
        return [type(node) for node in nodes]

    for key in config.keys[:2]:
        plain = tree("first", key)
        assert all(tree(odd, key) == plain for odd in ODD_NAMES)


def keys_of(edit):
    (table,) = (node for node in ast.walk(ast.parse(edit.after)) if isinstance(node, ast.Dict))
    return [key.value for key in table.keys]


@pytest.mark.parametrize("layer", ["re:.*", "_default"])
def test_a_name_that_torchao_would_take_for_a_pattern_selects_itself_alone(layer):
    config = CONFIGS["torchao"]
    own, default = keys_of(edit_of(config, config.text, SetConfig(0, {layer: ("float",)}), (layer, "last")))
    assert (own[:3], default) == ("re:", "_default")
    assert [each for each in (layer, "last", "re:x") if re.fullmatch(own[3:], each)] == [layer]


@pytest.mark.parametrize("layer", ODD_NAMES)
def test_the_pattern_for_the_other_weights_matches_an_odd_name_as_text(layer):
    config = CONFIGS["transformers"]
    _, pattern = keys_of(edit_of(config, config.text, SetConfig(0, {"last": ("float",)}), (layer, "last")))
    regex = pattern[3:] if pattern.startswith("re:") else re.escape(pattern)
    assert re.fullmatch(regex, f"{layer}.weight")
    assert not re.fullmatch(regex, "other.weight")


def test_an_override_is_added_to_the_whole_of_a_conditional_quantizer():
    config = CONFIGS["x86"]
    text = (
        "q = X86InductorQuantizer().set_global(config); fast = True\nprepare_pt2e(model, q if fast else r)\n"
    )
    after = edit_of(config, text, SetConfig(0, {"conv": ("float",)})).after
    assert after.endswith('(model, (q if fast else r).set_module_name_qconfig("conv", None))\n')


def test_an_override_that_is_all_of_an_else_block_is_not_taken_out_of_it():
    config = CONFIGS["xnnpack, by statements"]
    call = "        self.q.set_module_name("
    text = config.text.replace(
        call, f"        if a:\n            b\n            c\n        else:\n    {call}"
    )
    assert "KeepFloat(" in ast.unparse(
        ast.parse(edit_of(config, text, SetConfig(0, {"head": ("float",)})).after)
    )


def test_a_copied_expression_needs_no_character_that_the_original_does_without():
    """Python reads the micro sign as a Greek letter, which Latin-1 does not have."""
    config = CONFIGS["x86"]
    text = "# coding: latin-1\n" + config.text.replace('configs["static"]', 'µ(\n"\\u20ac")')
    after = edit_of(config, text, SetConfig(0, {"conv": ("min-max",)})).after
    assert b'with_activations(\xb5("\\u20ac"), ' in after.encode("latin-1")


@pytest.mark.parametrize(
    ("candidates", "reason"),
    [
        ("/project/tried.py:候補", "quantize.py is in iso-8859-1, which has no '候'"),
        ("/project/my candidates.py:tried", "my candidates.py cannot be imported from quantize.py"),
    ],
)
def test_a_candidate_that_the_file_cannot_name_is_refused(candidates, reason):
    config, fix = CONFIGS["x86"], SetConfig(0, {"conv": ("custom:seven bits",)})
    with pytest.raises(NotEditableError, match=reason):
        edit_of(config, f"# coding: latin-1\n{config.text}", fix, candidates=candidates)

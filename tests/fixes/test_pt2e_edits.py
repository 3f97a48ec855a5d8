"""The edits of a PT2E quantizer, as text before and after."""

import ast
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qdqlint.fixes import writing
from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.report import ConfigSource, Conversion, Layer, Location, Override, Report
from qdqlint.rules.fix_types import SetConfig
from qdqlint.source.anchors import anchors
from qdqlint.source.edits import string_literal
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source
from tests.fixes.edited import builder_for, place, text_after

PATH = "/project/quantize.py"
LAYERS = (
    Layer("conv", "conv2d", True, module="conv", fused=("relu",), override=0),
    Layer("head", "linear", True, module="head", override=0),
    Layer("block.add", "add", True, module="block", functional=True, override=0),
)
HEADER = "from backend import XNNPACKQuantizer, get_symmetric_quantization_config\n\n"
CONFIG = "get_symmetric_quantization_config"


def report_for(text, dialect, layers):
    def last(*names):
        calls = [call for call in Source(text).calls_by_end.values() if callee(call) in names]
        call = max(calls, key=lambda each: (each.end_lineno, each.end_col_offset))
        return Location(PATH, call.func.end_lineno, (call.end_lineno, call.end_col_offset))

    built = last("XNNPACKQuantizer", "X86InductorQuantizer", "quantize")
    completed = last("set_global", "set_module_name", "quantize")
    override = Override("global", "", last("set_global", "quantize"), dialect, taken=("conv", "head"))
    config = ConfigSource(dialect, built, completed, last("prepare_pt2e", "quantize"))
    return Report(
        PATH,
        (Conversion("pt2e", None, layers=layers, overrides=(override,), config=config),),
        sources={PATH: text},
    )


def edited(text, *fixes, dialect="xnnpack", layers=LAYERS):
    """Applies the fixes one after the other, all from the report of the first text."""
    report, ran = report_for(text, dialect, layers), Source(text)
    for fix in fixes:
        now = Source(text)
        (edit,) = writing.edits_for(
            fix, report, EditBuilder(lambda _, now=now: now, anchors(ran, now).move), None
        )
        text = edit.after
        ast.parse(text)
    return text


def script(body):
    return HEADER + textwrap.dedent(body).lstrip("\n")


def swap(name, key):
    return SetConfig(0, {name: (key,)})


PLAIN = script(f"""
    quantizer = XNNPACKQuantizer().set_global({CONFIG}())  # int8
    prepared = prepare_pt2e(model, quantizer)
""")


def test_an_unfused_linear_takes_one_line():
    line = f'quantizer.set_module_name("head", {CONFIG}(is_per_channel=True))\n'
    assert edited(PLAIN, swap("head", "per-channel")) == PLAIN.replace("prepared =", f"{line}prepared =")


def test_a_factory_under_an_alias_still_takes_arguments():
    text = PLAIN.replace(f"{CONFIG}\n", f"{CONFIG} as int8\n").replace(f"{CONFIG}()", "int8()")
    after = edited(text, SetConfig(0, {"head": ("dynamic",)}, ("per-channel",)))
    assert ".set_global(int8(is_per_channel=True))" in after
    assert 'set_module_name("head", int8(is_per_channel=True, is_dynamic=True))' in after


def test_layers_whose_keys_mean_the_same_share_a_member():
    text = PLAIN.replace(f"{CONFIG}()", "own")
    fix = SetConfig(0, {"conv": ("per-channel", "min-max"), "block.add": ("min-max", "per-channel")})
    assert 'in_layers("conv", "block.add")' in edited(text, fix)


def test_a_convolution_takes_a_composite_with_its_import():
    text = edited(PLAIN, swap("conv", "per-channel"))
    assert "import ComposableQuantizer\n\n\ndef in_layers(" in text
    assert text.endswith(
        textwrap.dedent(f"""
            quantizer = XNNPACKQuantizer().set_global({CONFIG}())  # int8
            quantizer = ComposableQuantizer([
                XNNPACKQuantizer()
                .set_global({CONFIG}(is_per_channel=True))
                .set_filter_function(in_layers("conv")),
                quantizer,
            ])
            prepared = prepare_pt2e(model, quantizer)
        """)
    )


@pytest.mark.parametrize("name", ["conv", "head"])
@pytest.mark.parametrize(
    ("first", "second"), [("per-channel", "float"), ("float", "dynamic"), ("per-channel", "dynamic")]
)
def test_a_second_swap_replaces_the_first(name, first, second):
    text = edited(PLAIN, swap(name, first), swap(name, second))
    assert text.count(f'"{name}"') == 1
    assert text.count("ComposableQuantizer([") <= 1
    assert text.count("def in_layers") <= 1
    assert ("is_dynamic=True" in text) == (second == "dynamic")
    assert ("KeepFloat(in_layers" in text) == (second == "float")


def test_a_swap_takes_one_name_out_of_a_shared_member_and_keeps_float_first():
    both = SetConfig(0, {"conv": ("float",), "block.add": ("float",)})
    text = edited(PLAIN, both, swap("conv", "per-channel"))
    assert text.index('KeepFloat(in_layers("block.add"))') < text.index(
        'set_filter_function(in_layers("conv"))'
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("()", "(is_per_channel=True)"),
        ("(False)", "(True)"),
        ("(is_qat=False)", "(is_qat=False, is_per_channel=True)"),
        ("(is_per_channel=False, act_qmin=-127)", "(is_per_channel=True, act_qmin=-127)"),
        ("(\n    is_qat=False,  # later\n)", "(\n    is_qat=False,\n    is_per_channel=True,  # later\n)"),
        ("(act_qmin=(-127))", "(act_qmin=(-127), is_per_channel=True)"),
    ],
)
def test_the_global_config_is_changed_where_it_is_made(before, after):
    text = script("config = {}{}\nprepare_pt2e(model, XNNPACKQuantizer().set_global(config))\n")
    fix = SetConfig(0, everywhere=("per-channel",))
    assert edited(text.format(CONFIG, before), fix) == text.format(CONFIG, after)


def test_overrides_go_after_the_loop_that_completes_the_quantizer():
    text = script(f"""
        def build():
            q = XNNPACKQuantizer()
            q.set_global({CONFIG}())
            for name in ['a', 'b']:
                q.set_module_name(name, other)
            return q
        prepare_pt2e(model, build())
    """)
    line = f"    q.set_module_name('head', {CONFIG}(is_per_channel=True))\n"
    assert edited(text, swap("head", "per-channel")) == text.replace("    return q", f"{line}    return q")


def test_x86_keeps_a_layer_in_float_with_an_override_of_its_own():
    text = (
        "def build():\n    return X86InductorQuantizer().set_global(config)\nprepare_pt2e(model, build())\n"
    )
    expected = text.replace("(config)", '(config).set_module_name_qconfig("conv", None)')
    assert edited(text, swap("conv", "float"), dialect="x86") == expected


def test_a_config_inside_a_library_is_not_edited_but_given_as_a_snippet():
    with pytest.raises(NotEditableError, match="a library builds") as caught:
        edited("import library\nquantized = library.quantize(model)\n", swap("conv", "per-channel"))
    assert 'in_layers("conv")' in caught.value.snippet
    ast.parse(caught.value.snippet)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    newline=st.sampled_from(["\n", "\r\n"]),
    indent=st.sampled_from(["    ", "  ", "\t"]),
    gap=st.sampled_from(["", " ", "\n", "  # é🙂\n"]),
    form=st.sampled_from(
        ["q = {}\n\0return q", "return {}", "q: object = ({})\n\0return q", "return ({})  # done"]
    ),
    last_newline=st.booleans(),
    key=st.sampled_from(["per-channel", "float", "min-max", "percentile"]),
    name=st.sampled_from(["conv", "head"]),
)
def test_formatting_does_not_change_what_an_edit_does(newline, indent, gap, form, last_newline, key, name):
    def config(indent, gap):
        body = form.format(f"XNNPACKQuantizer({gap}).set_global({gap}{CONFIG}({gap}){gap})").replace(
            "\0", indent
        )
        return f"{HEADER}def build():\n{indent}{body}\nprepare_pt2e(model, build())"

    text = (config(indent, gap) + "\n" * last_newline).replace("\n", newline)
    result = edited(text, swap(name, key))
    assert ast.dump(ast.parse(result)) == ast.dump(ast.parse(edited(config("    ", ""), swap(name, key))))
    assert result.count("\n") == result.count(newline)
    assert result.count("# é🙂") == text.count("# é🙂")
    assert result.endswith(newline) == last_newline


@settings(derandomize=True)
@given(st.text(), st.sampled_from("'\""))
def test_any_layer_name_stays_text_in_generated_code(name, quote):
    literal = string_literal(name, quote)
    assert ast.literal_eval(literal) == name
    assert literal.isascii()


@pytest.mark.parametrize("setter", ["set_function_type_qconfig", "set_module_type_qconfig"])
def test_a_new_default_changes_the_rule_by_type_of_an_x86_quantizer(setter):
    config = "get_default_x86_inductor_quantization_config"
    text = f"quantizer = X86InductorQuantizer()\nquantizer.{setter}(linear, {config}())\n"
    text += "prepare_pt2e(model, quantizer)\n"
    built, rule, used = (place(text, each) for each in ("X86InductorQuantizer", setter, "prepare_pt2e"))
    override = Override("type", "linear", rule, "x86", taken=("conv", "head"))
    source = ConfigSource("x86", built, rule, used)
    conversion = Conversion("pt2e", None, layers=LAYERS, overrides=(override,), config=source)

    edits = writing.edits_for(
        SetConfig(0, everywhere=("dynamic",)), Report(PATH, (conversion,)), builder_for(text)
    )

    wanted = text.replace(f"{config}()", f"{config}(is_dynamic=True)")
    assert ast.unparse(ast.parse(text_after(edits))) == ast.unparse(ast.parse(wanted))

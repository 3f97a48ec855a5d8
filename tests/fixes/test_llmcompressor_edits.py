"""Edits of llm-compressor's recipes, as text before and after, and as the library would read them."""

import ast
import json
import re
from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.writing import edits_for
from qdqlint.report import Candidate, ConfigSource, Conversion, Layer, Location, Override, QParams, Report
from qdqlint.report.recipe import RecipeGroup, RecipeStep
from qdqlint.rules.fix_types import RenamePattern, SetConfig
from qdqlint.source.anchors import anchors
from qdqlint.source.yaml_source import source_of
from tests.fixes.edited import PATH, place, script

YAML = "/project/recipe.yaml"
PARTS = ("attn.q_proj", "attn.k_proj", "mlp.up_proj", "mlp.down_proj")
NAMES = [*(f"model.layers.{index}.{part}" for index in range(12) for part in PARTS), "lm_head"]
DOWN = [name for name in NAMES if name.endswith("down_proj")]


def weights(bits, group):
    blocks = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"weights": {"num_bits": bits, "type": "int", "symmetric": True, **blocks}}


PRESETS = {"W4A16": weights(4, 128), "W8A16": weights(8, 128)}
SCHEMES = {"int4-g128": weights(4, 128), "int8-g128": weights(8, 128), "int4-g32": weights(4, 32)}
SCHEMES["int8-channel"] = weights(8, None)
TO_FLOAT = SetConfig(0, dict.fromkeys(DOWN, ("float",)))
TO_PRESET = SetConfig(0, dict.fromkeys(DOWN, ("int8-g128",)))
TO_GROUP = SetConfig(0, {DOWN[0]: ("int8-channel",)})
GPTQ = SetConfig(0, repairs=("gptq",))


def spelled(scheme):
    return repr(scheme | {"preset": next((name for name, each in PRESETS.items() if each == scheme), None)})


def listed(targets):
    return [targets] if isinstance(targets, str) else list(targets)


def groups_of(arguments):
    """Each name with its targets and its scheme."""
    if groups := arguments.get("config_groups"):
        return {name: (each["targets"], {"weights": each["weights"]}) for name, each in groups.items()}
    scheme = arguments["scheme"]
    presets = {scheme: arguments.get("targets", "Linear")} if isinstance(scheme, str) else scheme
    return {name: (listed(targets), PRESETS[name]) for name, targets in presets.items()}


def matches(target, name):
    return re.match(target[3:], name) if target.startswith("re:") else target == name


def decided(arguments, name):
    """The target that wins a layer, and its scheme, in the order of compressed-tensors."""
    assert not (arguments.get("scheme") and arguments.get("config_groups"))
    if ignored := [each for each in arguments.get("ignore") or () if matches(each, name)]:
        return ignored[0], None
    schemes = {each: scheme for targets, scheme in groups_of(arguments).values() for each in targets}
    named = [each for each in sorted(schemes, key=lambda x: ("re:" in x, x)) if matches(each, name)]
    target = next(iter(named), "Linear")
    return target, schemes.get(target)


def read(path, text):
    """The class and the arguments of the last modifier."""
    if path == PATH:
        names = {
            name: lambda name=name, **given: {name: given}
            for name in ("QuantizationModifier", "GPTQModifier")
        }
        names |= {"QuantizationScheme": dict, "QuantizationArgs": dict}
        names["preset_name_to_scheme"] = lambda name, targets: {"targets": targets, **PRESETS[name]}
        exec(re.sub(r"from (llmcompressor|compressed_tensors).*", "", text), names)
        if not isinstance(text := names["recipe"], str):
            return next(iter(text.items()))
    return list(yaml.safe_load(text)["quant_stage"]["quant_modifiers"].items())[-1]


def line_with(words, path, text):
    return Location(path, max(n for n, line in enumerate(text.split("\n"), 1) if words in line))


def report_for(path, text):
    kind, arguments = read(path, text)
    where = place(text, kind) if f"{kind}(" in text else line_with(kind, path, text)
    groups = [RecipeGroup(name, tuple(x[0]), spelled(x[1])) for name, x in groups_of(arguments).items()]
    form = {str: "preset", dict: "presets"}.get(type(arguments.get("scheme")), "groups")
    step = RecipeStep(kind, where, form, tuple(groups), tuple(arguments.get("ignore") or ()))
    candidates = tuple(Candidate(key, key, 0.0, spelling=spelled(each)) for key, each in SCHEMES.items())
    overrides = tuple(Override(scope, "", where, used=where) for scope in ("name", "global"))
    layers = []
    for name in NAMES:
        target, scheme = decided(arguments, name)
        layer = Layer(name, "linear", bool(scheme), name, weight_qparams=scheme and QParams("int4"))
        layers.append(replace(layer, candidates=candidates, override=int(target == "Linear")))
    config = ConfigSource("llmcompressor", steps=(step,))
    conversion = Conversion("llmcompressor", None, layers=tuple(layers), overrides=overrides, config=config)
    return Report(PATH, (conversion,), sources={path: text})


def edited(fix, text, path=PATH, now=None, report=None):
    old, new = source_of(path, text), source_of(path, now or text)
    edits = edits_for(
        fix, report or report_for(path, text), EditBuilder({path: new}.get, anchors(old, new).move)
    )
    return edits[0].after if edits else new.text


def call(arguments):
    return f"recipe = QuantizationModifier({arguments})\n"


def document(arguments, indent=""):
    lines = ["quant_stage:", "  quant_modifiers:", "    QuantizationModifier:"]
    lines += (f"      {line}" for line in script(arguments).splitlines())
    return "".join(f"{indent}{line}\n" for line in lines)


def test_a_recipe_for_a_submodule_names_layers_from_there():
    report = report_for(PATH, text := call('scheme="W4A16"'))
    (conversion,) = report.conversions
    overrides = tuple(replace(each, prefix="model.layers") for each in conversion.overrides)
    report = replace(report, runs=(replace(conversion, overrides=overrides),))

    _, arguments = read(PATH, edited(SetConfig(0, {DOWN[1]: ("float",)}), text, report=report))

    inside = [name.removeprefix("model.layers.") for name in NAMES[:-1]]
    assert [name for name in inside if not decided(arguments, name)[1]] == ["1.mlp.down_proj"]


@pytest.mark.parametrize(
    ("fix", "before", "after"),
    [
        (SetConfig(0, everywhere=("int8-g128",)), "scheme='W4A16'", "scheme='W8A16'"),
        (TO_PRESET, 'targets="re:.*down", scheme="W4A16"', 'targets="re:.*down", scheme="W8A16"'),
        (
            SetConfig(0, {"lm_head": ("int4-g128",)}),
            'scheme="W4A16", ignore=["lm_head"]',
            'scheme="W4A16", ignore=[]',
        ),
        (TO_FLOAT, 'scheme="W4A16"', 'scheme="W4A16", ignore=["re:.*down_proj$"]'),
        (
            TO_FLOAT,
            'ignore=["lm_head"], scheme="W4A16"',
            'ignore=["lm_head", "re:.*down_proj$"], scheme="W4A16"',
        ),
        (TO_FLOAT, 'ignore=[], scheme="W4A16"', 'ignore=["re:.*down_proj$"], scheme="W4A16"'),
        (
            SetConfig(0, dict.fromkeys(DOWN[:3], ("float",))),
            'scheme="W4A16"',
            r'scheme="W4A16", ignore=[r"re:.*layers\.(0|1|2)\.mlp\.down_proj$"]',
        ),
        (
            TO_PRESET,
            'targets="Linear", scheme="W4A16"',
            'scheme={"W4A16": ["Linear"], "W8A16": ["re:.*down_proj$"]}',
        ),
        (
            SetConfig(0, {"lm_head": ("int4-g128",)}),
            'scheme="W4A16", ignore=["x", "lm_head"]',
            'scheme="W4A16", ignore=["x"]',
        ),
        (
            SetConfig(0, dict.fromkeys(DOWN, ("int4-g128",))),
            'scheme={"W4A16": "Linear", "W8A16": ["re:.*down"]}',
            'scheme={"W4A16": "Linear"}',
        ),
        (
            SetConfig(0, {"lm_head": ("int4-g128",)}),
            'scheme="W4A16", targets="re:.*_proj"',
            'scheme="W4A16", targets=["re:.*_proj", "lm_head"]',
        ),
    ],
)
def test_a_modifiers_arguments_change_as_little_as_they_can(fix, before, after):
    assert edited(fix, call(before)) == call(after)


def test_a_scheme_without_a_preset_becomes_config_groups():
    before = """
        recipe = QuantizationModifier(
            targets="Linear",
            scheme="W4A16",  # For vLLM.
            ignore=["lm_head"],
        )
    """
    after = """
        recipe = QuantizationModifier(
            config_groups={
                "group_0": {
                    "targets": ["Linear"],
                    "weights": {
                        "num_bits": 4,
                        "type": "int",
                        "symmetric": True,
                        "strategy": "group",
                        "group_size": 32,
                    },
                }
            },  # For vLLM.
            ignore=["lm_head"],
        )
    """
    assert edited(SetConfig(0, everywhere=("int4-g32",)), script(before)) == script(after)


def test_a_preset_among_other_groups_is_made_by_its_name():
    after = edited(TO_GROUP, call('scheme="W4A16"'))
    assert after.startswith("from compressed_tensors.quantization import preset_name_to_scheme\n")
    assert '"group_0": preset_name_to_scheme("W4A16", ["Linear"]),' in after


OBJECTS = script("""
    args = QuantizationArgs(num_bits=4, type="int", symmetric=True, strategy="group", group_size=128)
    skipped = ["lm_head"]
    groups = {"all": QuantizationScheme(targets=["Linear"], weights=args)}
    recipe = QuantizationModifier(config_groups=groups, ignore=skipped)
""")


def test_variables_that_nothing_else_reads_change_where_they_are_made():
    after = edited(SetConfig(0, TO_FLOAT.layers, ("int8-channel",)), OBJECTS)
    expected = OBJECTS.replace("=4", "=8").replace('"group", group_size=128', '"channel"')
    assert after == expected.replace('"lm_head"', '"lm_head", "re:.*down_proj$"')


def test_variables_that_others_read_stay_as_they_are():
    before = OBJECTS + "other = skipped, groups\n"
    after = edited(TO_FLOAT.then(SetConfig(0, {"model.layers.0.mlp.up_proj": ("int8-channel",)})), before)
    assert after.startswith("".join(before.splitlines(True)[:3]))
    assert "**groups," in after
    assert '[*skipped, "re:.*down_proj$"]' in after


def test_gptq_takes_the_place_of_the_plain_modifier_and_of_its_import():
    before = "from llmcompressor.modifiers.quantization import QuantizationModifier\n" + call(
        'scheme="W4A16"'
    )
    assert edited(GPTQ, before) == before.replace("QuantizationModifier", "GPTQModifier")
    still_used = edited(GPTQ, f"{before}kind = QuantizationModifier\n")
    assert "import GPTQModifier, QuantizationModifier\nrecipe = GPTQModifier(" in still_used
    text = document("scheme: W4A16")
    assert edited(GPTQ, text, YAML) == text.replace("QuantizationModifier", "GPTQModifier")


YAML_EDITS = [
    (SetConfig(0, everywhere=("int8-g128",)), "scheme: 'W4A16'  # Small.", "scheme: 'W8A16'  # Small."),
    (TO_FLOAT, "scheme: W4A16  # Small.", 'scheme: W4A16  # Small.\nignore: ["re:.*down_proj$"]'),
    (TO_FLOAT, "ignore:\nscheme: W4A16", 'ignore: ["re:.*down_proj$"]\nscheme: W4A16'),
    (TO_FLOAT, "ignore: ['lm_head']\nscheme: W4A16", "ignore: ['lm_head', 're:.*down_proj$']\nscheme: W4A16"),
    (
        SetConfig(0, dict.fromkeys(DOWN[:3], ("float",))),
        "ignore:\n- lm_head  # Tied.\nscheme: W4A16",
        "ignore:\n- lm_head  # Tied.\n- 're:.*layers\\.(0|1|2)\\.mlp\\.down_proj$'\nscheme: W4A16",
    ),
    (
        TO_PRESET,
        "targets: [Linear]  # All.\nscheme: W4A16  # Small.",
        '# All.\nscheme:  # Small.\n  W4A16: [Linear]\n  W8A16: ["re:.*down_proj$"]',
    ),
    (
        SetConfig(0, TO_GROUP.layers, ("int4-g32",)),
        """
        config_groups:
          group_0:
            targets: [Linear]
            weights: {num_bits: 4, type: int, symmetric: true, strategy: group, group_size: 128}
        # The end.
        """,
        """
        config_groups:
          group_0:
            targets: [Linear]
            weights: {num_bits: 4, type: int, symmetric: true, strategy: group, group_size: 32}
          group_1:
            targets: [model.layers.0.mlp.down_proj]
            weights:
              num_bits: 8
              type: int
              symmetric: true
              strategy: channel
        # The end.
        """,
    ),
]
HOLDERS = {
    "file": lambda text: document(text),
    "CRLF": lambda text: document(text).replace("\n", "\r\n"),
    "no last line end": lambda text: document(text).removesuffix("\n"),
    "string": lambda text: 'recipe = """\n' + document(text, "    ").replace("\\", "\\\\") + '"""\n',
    "raw string": lambda text: f"recipe = r'''\n{document(text)}'''\n".replace("\n", "\r\n"),
    "f-string": lambda text: (
        'a = 1\nrecipe = rf"""\nargs: {a}\n' + re.sub(r"[{}]", r"\g<0>\g<0>", document(text)) + '"""\n'
    ),
    "one line": lambda text: f"recipe = {document(text)!a}\n",
}


def path_of(text):
    return PATH if "recipe = " in text else YAML


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("fix", "before", "after"), YAML_EDITS)
def test_yaml_keeps_its_comments_quotes_and_style(fix, before, after, holder):
    before, after = HOLDERS[holder](before), HOLDERS[holder](after)
    result = edited(fix, before, path_of(before))
    if holder == "one line":
        assert ast.dump(ast.parse(result)) == ast.dump(ast.parse(after))
    else:
        assert result == after


def test_json_stays_json():
    data = yaml.safe_load(document("scheme: W4A16\nignore: [lm_head]"))
    fix = TO_GROUP.then(SetConfig(0, dict.fromkeys(DOWN[1:4], ("float",))))
    after = json.loads(edited(fix, json.dumps(data, indent=2), "/project/recipe.json"))
    arguments = after["quant_stage"]["quant_modifiers"]["QuantizationModifier"]
    assert [decided(arguments, name)[1] for name in DOWN[:5]] == [
        weights(8, None),
        *[None] * 3,
        weights(4, 128),
    ]


STARTS = [
    call('targets=["Linear"], scheme="W4A16", ignore=["lm_head", "re:.*0.attn"]'),
    OBJECTS,
    call('targets=["Linear", "re:.*up_proj"], scheme="W8A16"'),
    *(
        holder("ignore: [lm_head]\nscheme:\n  W4A16: Linear\n  W8A16:\n    - re:.*mlp")
        for holder in HOLDERS.values()
    ),
    "quant_stage: {quant_modifiers: {QuantizationModifier: {targets: ['re:.*_proj'], scheme: W4A16}}}",
]
KEYS = st.sampled_from([*SCHEMES, "float"])
LAYERS = st.lists(
    st.tuples(st.sampled_from(["", "up", "attn", r"\.1\.", r"\.[2-9]\.m", "11.attn.q"]), KEYS), max_size=3
)
PLANS = st.tuples(LAYERS, st.sampled_from([None, *SCHEMES]))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.sampled_from(STARTS), st.lists(PLANS, min_size=1, max_size=3))
def test_every_layer_gets_its_scheme_after_any_series_of_fixes(text, plans):
    path = path_of(text)
    for choices, default in plans:
        layers = {name: (key,) for part, key in choices for name in NAMES[1:] if re.search(part, name)}
        expected = {}
        for name in NAMES:
            target, scheme = decided(read(path, text)[1], name)
            follows = default and scheme and target == "Linear"
            expected[name] = (
                SCHEMES.get(layers[name][0]) if name in layers else SCHEMES[default] if follows else scheme
            )
        text = edited(SetConfig(0, layers, (default,) if default else ()), text, path)
        arguments = read(path, text)[1]
        assert {name: decided(arguments, name)[1] for name in NAMES} == expected, text


@pytest.mark.parametrize("text", [call('scheme="W4A16"'), document("scheme: W4A16")])
@pytest.mark.parametrize("second", [TO_GROUP, TO_PRESET, SetConfig(0, everywhere=("int8-g128",))])
def test_a_second_fix_before_the_next_run_never_gives_both_a_scheme_and_groups(text, second):
    path = path_of(text)
    after = edited(second, text, path, now=edited(TO_GROUP, text, path))
    assert read(path, after) == read(path, edited(second, text, path))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (call('**{"scheme": "W4A16"}'), "unpacked"),
        (document("scheme: &both W4A16\nnote: *both"), "shared"),
        (document("<<: {scheme: W4A16}"), "merged"),
        (f'recipe = (\n"quant_stage:\\n"\n{document("scheme: W4A16")[13:]!r})\n', "not written out"),
    ],
)
def test_what_cannot_be_edited_is_given_to_paste(text, reason):
    with pytest.raises(NotEditableError, match=reason) as error:
        edited(
            SetConfig(0, everywhere=("int4-g32",)) if reason != "shared" else TO_PRESET, text, path_of(text)
        )
    assert error.value.snippet.startswith("QuantizationModifier(")


RESPELLED = r"re:.*\.down_proj{1}$"


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("written", ["[a, %s]  # down_proj", "['%s']", '["%s"]', "\n  - %s"])
def test_a_respelled_pattern_is_quoted_for_yaml_and_for_python(holder, written):
    text = holder(f"scheme: W4A16\nignore: {written % 'down_proj'}")
    path = path_of(text)
    fix = RenamePattern(0, line_with("down_proj", path, text), "down_proj", RESPELLED)
    after = edited(fix, text, path)
    assert read(path, after)[1]["ignore"][-1] == RESPELLED
    assert after.count("# down_proj") == text.count("# down_proj")
    assert edited(fix, text, path, now=after) == after


def test_a_respelled_pattern_is_a_raw_string_in_python():
    text = call("scheme='W4A16', ignore=['down_proj']")
    fix = RenamePattern(0, Location(PATH, 1), "down_proj", RESPELLED)
    assert edited(fix, text) == text.replace("'down_proj'", f"r'{RESPELLED}'")


def test_a_file_that_another_script_quantizes_with_is_left_alone(tmp_path):
    text, path = document("scheme: W4A16"), str(tmp_path / "recipe.yaml")
    report = replace(report_for(path, text), script=str(tmp_path / "quantize.py"))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "own.py").write_text('oneshot(recipe="recipe.yaml")')
    assert edited(TO_FLOAT, text, path, report=report) != text
    (tmp_path / "other.py").write_text('oneshot(recipe="recipe.yaml")')
    with pytest.raises(NotEditableError, match=r"other\.py uses recipe\.yaml too"):
        edited(TO_FLOAT, text, path, report=report)


def test_a_scheme_that_is_filled_in_is_replaced_whole():
    text = 'bits = 4\nrecipe = f"""\n' + document("scheme:\n  W{bits}A16: [Linear]") + '"""\n'
    after = edited(SetConfig(0, everywhere=("int8-g128",)), text)
    assert after == text.replace("{bits}", "8")


def test_a_long_line_of_yaml_in_a_string_is_not_broken_as_python():
    text = HOLDERS["string"](f"scheme: W4A16\nignore: [{'a' * 80}]")
    assert edited(TO_FLOAT, text) == text.replace("a]", 'a, "re:.*down_proj$"]')

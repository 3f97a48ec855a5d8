"""An edit of a shared helper. Each script is run against a library that prints the config that it gets."""

import subprocess
import sys
from dataclasses import replace

import pytest

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.writing import edits_for
from qdqlint.rules.fix_types import SetConfig
from qdqlint.source.text import Source
from tests.fixes.dialects import CONFIGS, report_for

LIBRARY = """\
def get_symmetric_quantization_config(is_per_channel=False):
    return is_per_channel
class XNNPACKQuantizer(dict):
    def set_global(self, config):
        return self.set_module_name("", config)
    def set_module_name(self, name, config):
        self[name] = config
        return self
def prepare_pt2e(model, quantizer):
    print(quantizer)
"""
IMPORT = "from backend import XNNPACKQuantizer, get_symmetric_quantization_config, prepare_pt2e\n"
BUILD = "XNNPACKQuantizer().set_global(get_symmetric_quantization_config())"
FUNCTION = f"def quantize(model):\n    q = {BUILD}\n    return prepare_pt2e(model, q)\n"
CALL = "from helper import quantize\nquantize(None)\n"
HELPERS = {
    "function": (FUNCTION, CALL),
    "aliased": (FUNCTION, "from helper import quantize as q\nq(None)\n"),
    "through another": (
        f"def build():\n    return {BUILD}\n"
        "def quantize(model, **options):\n    prepare_pt2e(model, build())\n",
        "import helper\nhelper.quantize(None)\n",
    ),
    "method": (
        f"class Job:\n    def run(self, size=(1)):\n        for _ in [1]:\n            q = {BUILD}\n"
        "            prepare_pt2e(None, q)\n",
        "from helper import Job\nJob().run()\n",
    ),
}
GLOBAL, HEAD = SetConfig(0, everywhere=("per-channel",)), SetConfig(0, {"head": ("per-channel",)})


def write(folder, helper, script, has_other=True):
    files = {"backend": LIBRARY, "helper": IMPORT + helper, "quantize": script, "other": script * has_other}
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)


def apply(folder, fix):
    helper, script = str(folder / "helper.py"), str(folder / "quantize.py")
    texts = {str(folder / name): (folder / name).read_text() for name in ("helper.py", "quantize.py")}
    report = replace(
        report_for(CONFIGS["xnnpack, returned"], texts[helper], path=helper), script=script, sources=texts
    )
    edits = edits_for(fix, report, EditBuilder(lambda path: Source(texts[path]), lambda location: location))
    for edit in edits:
        (folder / edit.path).write_text(edit.after)
    return edits


def printed(folder, name):
    return subprocess.check_output([sys.executable, "-BS", name], cwd=folder, text=True).strip()


@pytest.mark.parametrize("name", HELPERS)
@pytest.mark.parametrize(("fix", "config"), [(GLOBAL, "{'': True}"), (HEAD, "{'': False, 'head': True}")])
def test_only_the_fixed_script_gets_the_new_config(tmp_path, name, fix, config):
    write(tmp_path, *HELPERS[name])
    apply(tmp_path, fix)
    assert (printed(tmp_path, "quantize.py"), printed(tmp_path, "other.py")) == (config, "{'': False}")


def test_a_helper_that_no_other_script_uses_is_edited_in_place(tmp_path):
    write(tmp_path, FUNCTION + "def load(): ...\n", CALL, has_other=False)
    (tmp_path / "other.py").write_text("from helper import load\n")
    (edit,) = apply(tmp_path, GLOBAL)
    assert edit.after == edit.before.replace("config())", "config(is_per_channel=True))")


def test_a_quantizer_that_others_import_is_left_alone(tmp_path):
    write(tmp_path, f"Q = {BUILD}\ndef quantize(model):\n    prepare_pt2e(model, Q)\n", CALL)
    with pytest.raises(NotEditableError, match=r"other\.py uses this config too") as caught:
        apply(tmp_path, GLOBAL)
    assert "XNNPACKQuantizer().set_global(" in caught.value.snippet

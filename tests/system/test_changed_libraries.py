"""Other releases of torch and torchao: the installed ones, with names changed in their source."""

import contextlib
import re
import sys
import sysconfig
from pathlib import Path

import pytest

from qdqlint.session.workers import Workers
from tests.project import Project, diagnostics_of, report_of
from tests.system.flow_scripts import EAGER, FX, MODEL, PT2E, TORCHAO

pytestmark = pytest.mark.system

INSTALLED = Path(sysconfig.get_path("purelib"))
TORCH = "torch 9.1.0 (tested: 2.11 to 2.16)"
AO = "torchao 7.0.0 (tested: 0.17 to 0.18)"


class Overlay:
    """Links to the installed packages, but for the files that are changed."""

    def __init__(self, folder):
        self.site = folder / "site-packages"
        self.site.mkdir()

    def own(self, name):
        """Makes the folders above it real, and returns its path, which is free."""
        for parent in Path(name).parents[-2::-1]:
            folder = self.site / parent
            if folder.is_symlink() or not folder.exists():
                folder.unlink(missing_ok=True)
                folder.mkdir()
                for entry in (INSTALLED / parent).iterdir():
                    if entry.name != "__pycache__":
                        (folder / entry.name).symlink_to(entry)
        (self.site / name).unlink(missing_ok=True)
        return self.site / name

    def replace(self, files, pattern, replacement):
        changed = 0
        for name in (path.relative_to(INSTALLED) for path in INSTALLED.glob(files)):
            source = (self.site if (self.site / name).exists() else INSTALLED) / name
            text, count = re.subn(pattern, replacement, source.read_text(encoding="utf-8"))
            if count:
                self.own(name).write_text(text, encoding="utf-8")
                changed += 1
        assert changed, f"{files} has no {pattern}"


@pytest.fixture(scope="module")
def future(tmp_path_factory):
    overlay = Overlay(tmp_path_factory.mktemp("future"))
    overlay.replace("torch/version.py", r"__version__ = '.*'", "__version__ = '9.1.0'")
    overlay.replace("torchao/__init__.py", r'version\("torchao"\)', '"7.0.0"')
    # A module, a function, a parameter and an attribute: one for each flow.
    overlay.replace("torchao/**/*.py", r"\bquant_api\b", "entry")
    for package in ("torchao/quantization", "torchao/prototype/quantization"):
        (overlay.site / package / "quant_api.py").rename(overlay.site / package / "entry.py")
    overlay.replace("torch/ao/quantization/quantize_fx.py", r"\b_convert_fx\b", "_lower_fx")
    overlay.replace("torchao/quantization/pt2e/quantize_pt2e.py", r"(?<![.\w])quantizer\b", "recipe")
    for package in ("torch/ao/quantization", "torch/quantization", "torchao"):
        overlay.replace(f"{package}/**/*.py", r"\b_remove_qconfig\b", "_drop_qconfig")
    # As in torchao 0.19, another step folds part of the graph before `constant_fold` is called.
    overlay.replace(
        "torchao/quantization/pt2e/quantize_pt2e.py",
        r"(?s)\n( +)(constant_fold\(model, _quant_node_constraint\).*)",
        r"\n\1_fold_quantize_into_mutable_buffers(model)\n\1\2\n"
        r"def _fold_quantize_into_mutable_buffers(model, fold=constant_fold):\n"
        r"    fold(model, _quant_node_constraint)\n",
    )
    workers = Workers()
    yield workers, {"PYTHONPATH": str(overlay.site)}
    workers.close()


def analyzed(future, folder, script):
    workers, env = future
    project = Project(folder, workers)
    project.write("model.py", MODEL)
    project.write("quantize.py", script)
    return project, project.analyze(env=env)


@pytest.mark.parametrize(
    ("script", "library", "name"),
    [
        (TORCHAO, AO, "no module torchao.quantization.quant_api"),
        (FX, TORCH, "no torch.ao.quantization.quantize_fx._convert_fx"),
        (PT2E.replace(", quantizer)", ", recipe=quantizer)"), AO, "quantize_pt2e.prepare_pt2e"),
        (EAGER, TORCH, "_remove_qconfig"),
    ],
    ids=["module", "function", "signature", "attribute"],
)
def test_a_changed_name_is_ours_to_answer_for_and_the_script_goes_on(future, tmp_path, script, library, name):
    project, session = analyzed(future, tmp_path, script)
    (error,) = (each for each in diagnostics_of(session) if each.code == "script-error")
    assert all(part in error.message for part in (library, name, "no fault of the script")), error.message
    assert report_of(session).failure.location is None
    assert project.printed_sqnr() > 0


def test_a_flow_that_still_fits_is_measured_and_gets_a_note(future, tmp_path):
    project, session = analyzed(future, tmp_path, PT2E)
    report = report_of(session)
    assert report.failure is None, project.output
    (run,) = report.conversions
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert {f"qdqlint has not been tested with {each}." for each in (TORCH, AO)} <= set(run.notes)


def test_a_call_that_the_library_rejects_is_still_the_scripts(future, tmp_path):
    _, session = analyzed(future, tmp_path, PT2E.replace(", quantizer)", ", config=quantizer)"))
    failure = report_of(session).failure
    assert (failure.kind, failure.location.line) == ("raised", 10)
    assert "unexpected keyword argument 'config'" in failure.message


def test_a_torch_that_is_too_old_is_named_whether_or_not_it_works(tmp_path):
    overlay = Overlay(tmp_path)
    overlay.replace("torch/version.py", r"__version__ = '.*'", "__version__ = '2.1.2'")
    overlay.replace("torch/ao/quantization/quantize_fx.py", r"\b_convert_fx\b", "_lower_fx")
    words = "torch 2.1.2 is too old: qdqlint needs 2.11 or newer"
    env = {"PYTHONPATH": str(overlay.site)}
    with contextlib.closing(Workers()) as workers:
        project, session = analyzed((workers, env), tmp_path, FX)
        (error,) = diagnostics_of(session)
        assert error.message.startswith(words)
        assert f"Upgrade it for {sys.executable}" in error.message

        project.write("quantize.py", EAGER)
        assert project.run(env=env).notes[0].startswith(words)

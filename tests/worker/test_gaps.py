"""Wrappers around a library that differs from what they expect, and the range that we claim."""

import re
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

import pytest

from qdqlint.report import Conversion, Failure, Report
from qdqlint.worker.capture import gaps, run_state, versions
from qdqlint.worker.capture.patching import adapting, wrap

ROOT = Path(__file__).parents[2]


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setattr(run_state, "_state", run_state.RunState())
    module = ModuleType("torchao")
    module.__version__, module.calls = "0.19.0.dev1+cpu", []

    def divide(number, *, by=1):
        module.calls.append(number)
        return int(number) / by

    module.divide = divide
    monkeypatch.setitem(sys.modules, "torchao", module)
    return module


def failure_with(*flows):
    return gaps.disclosed(
        Report("script.py", tuple(Conversion(flow, None) for flow in flows)), final=True
    ).failure


@pytest.mark.parametrize(
    "around",
    [
        lambda real, number: real(number),
        lambda real, number, by: real(number, by),
        lambda real, number, by: real(number.gone, by=by),
        lambda real, number, by: real(number, by=by).gone,
    ],
    ids=["refuses the call", "passes it on wrongly", "fails before", "fails after"],
)
def test_the_real_function_runs_once_whatever_becomes_of_the_wrapper(library, around):
    wrap(library, "divide", around)
    assert (library.divide(6, by=2), library.calls) == (3, [6])
    assert re.search(r"torchao 0.19.0.dev1\+cpu \(tested: .*torchao.divide", failure_with("fx").message)


def test_what_the_real_function_raises_is_no_gap(library):
    wrap(library, "divide", lambda real, number: real(number))
    with pytest.raises(ValueError, match="six"):
        library.divide("six")
    with pytest.raises(TypeError, match=r"divide.* 'under'"):
        library.divide(6, under=2)
    assert (library.calls, failure_with("fx")) == (["six"], None)


def test_a_missing_name_fails_only_its_own_flow_or_a_script_without_results(library):
    with adapting("torchao", "pt2e"):
        wrap(library, "multiply", lambda real: real())
    assert failure_with("fx") is None
    assert "no torchao.multiply" in failure_with("pt2e").message
    assert "no torchao.multiply" in failure_with().message


def test_only_our_own_failure_names_the_untested_release(library):
    for kind in ("internal", "raised"):
        failure = gaps.disclosed(Report("script.py", failure=Failure(kind, "KeyError")), final=True).failure
        assert ("not been tested with torchao 0.19.0" in failure.message) == (kind == "internal")


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("0.9.0", False), ("0.17.0", True), ("0.18.3+cu130", True), ("0.19.0", False), ("unknown", False)],
)
def test_a_release_is_tested_if_its_series_is(library, version, is_tested):
    library.__version__ = version
    assert any("torchao" in note for note in versions.untested()) != is_tested


@pytest.mark.parametrize(
    ("kind", "shown"), [(None, "environment"), ("internal", "environment"), ("raised", "raised")]
)
def test_a_run_that_fails_with_too_old_a_release_says_so(library, kind, shown):
    library.__version__ = "0.9.0"
    report = Report("script.py", failure=kind and Failure(kind, "KeyError"))
    failure = gaps.disclosed(report, final=True).failure
    assert failure.kind == shown
    assert "torchao 0.9.0 is too old: qdqlint needs 0.17 or newer" in failure.message
    assert failure.message.startswith("KeyError") == (kind == "raised")
    assert failure_with("fx") is None


def test_the_version_of_a_namespace_package_is_read(monkeypatch):
    import executorch

    monkeypatch.setitem(sys.modules, "executorch", executorch)
    assert versions.described("executorch").startswith(f"executorch {metadata.version('executorch')} ")


def test_the_range_is_the_same_wherever_it_is_stated():
    def series(file, operator):
        text = (ROOT / file).read_text(encoding="utf-8")
        return dict(
            re.findall(rf'(?m)^(?:.*")?([\w-]+)(?:\[.*\])?{operator}(\d+(?:\.\d+)*?)(?:\.0)*(?![.\d])', text)
        )

    claimed, oldest = series("pyproject.toml", ">="), series("constraints-oldest.txt", "==")
    newest = series("requirements-llm.txt", "==") | series("constraints.txt", "==")
    newest |= series("requirements-newest.txt", "==")
    manual = (ROOT / "docs/install.md").read_text(encoding="utf-8")
    supported = {library: first for library, (first, _) in versions.TESTED.items()}
    assert {"pygls", "torch"} <= oldest.keys()
    assert oldest.items() <= {**claimed, **supported}.items()
    assert claimed["executorch"] == supported["executorch"]
    for library, (first, last) in versions.TESTED.items():
        package = {"modelopt": "nvidia-modelopt"}.get(library, library)
        assert f"| {package} | {first} | {last} |" in manual
        if library != "executorch":  # Its newest asks for another torch, and is not run in CI.
            assert f"{newest[package]}.".startswith(f"{last}.")

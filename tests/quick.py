"""`--quick`: the tests that need no torch, run where it cannot be imported."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

_FAKE_TORCH = """\
import pathlib

pathlib.Path(__file__).with_name("imported").touch()
raise ImportError("torch is out of reach under --quick")
"""
_NEEDS_TORCH = {"torch": True, "no_torch": False, "recorded": False}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that need no torch")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(QuickSuite(config))


def needs_torch(item):
    """The nearest marker decides. Without one, a test needs torch if it uses the shared worker."""
    marked = (_NEEDS_TORCH[mark.name] for mark in item.iter_markers() if mark.name in _NEEDS_TORCH)
    return next(marked, "workers" in item.fixturenames)


class QuickSuite:
    """Leaves out the files that import torch and the tests that need it, and fails any other that tries."""

    def __init__(self, config):
        assert "torch" not in sys.modules, "a plugin or a conftest.py has imported torch"
        folder, patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
        Path(folder.name, "torch.py").write_text(_FAKE_TORCH)
        patch.syspath_prepend(folder.name)
        patch.setenv("PYTHONPATH", folder.name, prepend=os.pathsep)
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(patch.undo)
        self._imported = Path(folder.name, "imported")

    def _was_imported(self):
        """In any process, since the last call."""
        was = self._imported.exists()
        self._imported.unlink(missing_ok=True)
        return was

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if isinstance(collector, pytest.Module) and self._was_imported():
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return report

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=list(filter(needs_torch, items)))
        items[:] = [item for item in items if not needs_torch(item)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self):
        yield
        if self._was_imported():
            pytest.fail("The test, or a process that it started, imported torch. Mark it `torch`.", False)

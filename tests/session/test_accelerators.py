"""A run can use the GPU, whatever its libraries do on import. The driver here is a stand-in."""

import subprocess
from pathlib import Path

import pytest

from qdqlint.session.workers import Workers
from tests.project import Project

ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
TELLS = f"""
import library
import ctypes, os

torch = getattr(library, "torch", None)
is_usable = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0 and not (torch and torch.cuda._is_in_bad_fork())
start = "warm" if library.imported_by != os.getpid() else "cold"
print("told:", start, "usable" * is_usable, os.environ.get("{ASK_NVML}"))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = Path(__file__).with_name("gpu_driver.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / name, source], check=True)
    return folder


@pytest.fixture
def run_after(tmp_path, driver):
    project = Project(tmp_path, Workers())
    project.write("quantize.py", TELLS)
    (site := tmp_path / "site-packages").mkdir()

    def run(library, **env):
        (site / "library.py").write_text(f"import os\nimported_by = os.getpid()\n{library}")
        project.analyze(env={"PYTHONPATH": str(site), "LD_LIBRARY_PATH": str(driver), **env})
        assert project.output.count("told:") == 1, project.output
        return project.output.partition("told: ")[2].splitlines()[0]

    yield run
    project.workers.close()


@pytest.mark.parametrize("value", [None, "0"])
def test_a_driver_that_is_only_loaded_keeps_the_worker_warm_and_the_environment_as_it_was(run_after, value):
    env = {ASK_NVML: value} if value else {}
    assert run_after("import ctypes\nctypes.CDLL('libcuda.so.1')", **env) == f"warm usable {value}"


def test_no_fork_follows_a_library_that_starts_the_driver(run_after):
    assert run_after("import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)") == "cold usable None"


@pytest.mark.system
def test_torchao_looks_for_a_gpu_and_the_worker_stays_warm(run_after):
    assert run_after("import torch, torchao\ntorch.cuda.is_available()") == "warm usable None"


@pytest.mark.system
def test_no_fork_follows_once_torch_has_asked_the_driver_and_there_is_a_gpu(run_after):
    """torch's runtime takes the stand-in for no GPU, so only NVML can tell it of one."""
    asks = "import torch\ntorch._C._cuda_getDeviceCount()\nassert not torch.cuda.is_initialized()"
    assert run_after(asks, **{ASK_NVML: "1"}) == "cold usable 1"

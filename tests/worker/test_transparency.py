"""A watched script behaves as it does under plain `python`."""

import gzip
import subprocess
import sys

import pytest

from qdqlint.session.workers import Workers
from tests.worker.scripts import analyze, told

SCRIPT = """
    import atexit, gzip, io, pickle, random, sys
    import numpy

    random.seed(1), numpy.random.seed(1)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval()
    batches = noise(2, 3, 4, 4, count=10)
    quantized = quantize(model, batches)
    tell([quantized(batch).sum().item() for batch in noise(2, 3, 4, 4, count=6)])
    tell([torch.rand(1).item(), random.random(), numpy.random.rand(), torch.is_grad_enabled()])
    tell([__name__, sys.argv, quantized.code, sorted(vars(quantized)), sorted(vars(model))])

    pickled = pickle.dumps([model, xnnpack().global_config.weight.dtype, torch.save, convert_pt2e])
    tell([b"qdqlint" in pickled, pickle.loads(pickled)[0](batches[0]).sum().item()])
    torch.export.save(torch.export.export(quantized, (batches[0],)), saved := io.BytesIO())
    tell(torch.export.load(io.BytesIO(saved.getvalue())).module()(batches[0]).sum().item())

    log, packed = open("log.txt", "w"), gzip.open("log.gz", "wt")
    log.write("never closed"), packed.write("never closed")
    atexit.register(log.write, ", and written to at exit")
    """


def test_numbers_graphs_pickles_and_files_are_the_same(project):
    def take_files():
        text, packed = project.root / "log.txt", project.root / "log.gz"
        found = text.read_text(), gzip.decompress(packed.read_bytes())
        text.unlink(), packed.unlink()
        return found

    session = analyze(project, SCRIPT)
    watched = take_files()
    command = [sys.executable, session.target.script]
    plain = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True)
    assert len(told(plain.stdout)) == 5
    assert told(project.output) == told(plain.stdout)
    assert watched == take_files() == ("never closed, and written to at exit", b"never closed")


@pytest.mark.no_torch
def test_a_cold_run_frees_the_scripts_cycles_and_flushes_all_files(project):
    libraries = project.root.parent / "site-packages"
    libraries.mkdir()
    for number in range(200):
        (libraries / f"part{number}.py").touch()
    imports = [f"import part{number}\n" for number in range(200)]
    (libraries / "early.py").write_text("log = open('library.txt', 'w')\n" + "".join(imports[:100]))
    (libraries / "late.py").write_text("".join(imports[100:]))
    script = """
        import gc, weakref
        import early

        def cycle(): pass
        cycle.itself = cycle
        alive = weakref.ref(cycle)
        import late
        del cycle
        gc.collect()
        print("frozen", gc.get_freeze_count() > 1000, "freed", alive() is None)
        early.log.write("never closed")
        """
    project.write("quantize.py", script)
    project.workers = Workers(warm=False)

    project.analyze(env={"PYTHONPATH": str(libraries)})

    assert "frozen True freed True" in project.output
    assert (project.root / "library.txt").read_text() == "never closed"

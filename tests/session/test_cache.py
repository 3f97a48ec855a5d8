"""Results hold until something that the run depended on changes."""

import os

from tests.worker.scripts import analyze


def test_what_makes_results_stale(project, monkeypatch):
    helper = project.write("helper.py", "WIDTH = 8\n")
    project.write("unrelated.py", "x = 1\n")
    project.write(
        "save.py",
        """
        import torch, safetensors.torch
        torch.save({"x": torch.ones(2)}, "weights.pt")
        safetensors.torch.save_file({"x": torch.ones(2)}, "weights.safetensors")
        """,
    )
    project.analyze("save.py")
    analyze(
        project,
        """
        import os, helper
        from safetensors.torch import load_file

        torch.load("weights.pt"), load_file("weights.safetensors"), os.getenv("GAIN")
        quantize(mlp(), noise(4, helper.WIDTH))
        """,
    )
    assert project.session().is_answered("end")

    helper.write_text("# The model's.\n\nWIDTH = (8)\n")
    project.write("unrelated.py", "x = 2\n")
    monkeypatch.setenv("NEVER_READ", "1")
    assert project.session(**{"sqnr-threshold-db": 30}).staleness() is None

    helper.write_text("WIDTH = 9\n")
    assert project.session().staleness() == "helper.py changed"
    helper.write_text("WIDTH = 8\n")

    for name in ("weights.pt", "weights.safetensors"):
        before = (project.root / name).stat()
        os.utime(project.root / name, ns=(before.st_atime_ns, before.st_mtime_ns + 1000))
        assert project.session().staleness() == f"{name} changed"
        os.utime(project.root / name, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert project.session(batches=2).staleness() == "the measuring settings changed"
    assert project.session(args=["--other"]).staleness() == "the script has not run"
    monkeypatch.setenv("GAIN", "2")
    assert project.session().staleness() == "$GAIN changed"


def test_a_damaged_entry_is_a_miss(project):
    session = analyze(project, "quantize(mlp(), noise(4, 8))")
    assert project.session().record == session.record
    (entry,) = project.cache.folder.glob("*.record")
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), b"\x01"):
        entry.write_bytes(damaged)
        assert project.session().record is None

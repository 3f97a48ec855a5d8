"""What `fix` does with the edits that it has found."""

import errno
import os
import resource
import stat
import subprocess
import sysconfig

import pytest

from qdqlint.cli.fix import deliver
from qdqlint.cli.running import UsageError
from qdqlint.report.installed import is_installed
from qdqlint.rules.fix_types import SetConfig
from qdqlint.source.edits import FileEdit, TextEdit
from qdqlint.source.files import read_source
from qdqlint.source.text import Position, Span
from tests.files.savings import FIXED, SAVINGS, SCRIPT
from tests.fixes.dialects import CONFIGS, edit_of


@pytest.fixture(autouse=True)
def _in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def insertion(path, data=b"a = 1\n", text="b = 2\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    end = Position(99, 0)
    return FileEdit(str(path), read_source(str(path)), (TextEdit(Span(end, end), text),))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(edits, folder, complaint):
    before = contents(folder)
    with pytest.raises(UsageError, match=f"{complaint}.*, so nothing was written"):
        deliver(edits, as_patch=False)
    assert contents(folder) == before


@pytest.mark.parametrize("tool", [None, ["git", "apply"], ["patch", "-p1", "--binary"]], ids=str)
@pytest.mark.parametrize("saving", SAVINGS.values(), ids=SAVINGS)
def test_every_byte_outside_the_edit_stays(tmp_path, capsysbinary, saving, tool):
    (path := tmp_path / saving.name).parent.mkdir(exist_ok=True)
    path.write_bytes(saving.data(SCRIPT))
    edit = edit_of(CONFIGS["x86"], read_source(str(path)), SetConfig(0, {"conv": ("float",)}), path=str(path))
    deliver([edit], as_patch=bool(tool))
    if tool:
        subprocess.run(tool, input=capsysbinary.readouterr().out, check=True)
    assert contents(tmp_path) == {path: saving.data(FIXED)}


@pytest.mark.parametrize("name", ["plain", "crlf", "form feeds", "no last newline"])
def test_git_applies_the_diff_that_the_json_holds(tmp_path, name):
    saving = SAVINGS[name]
    (path := tmp_path / saving.name).write_bytes(saving.data(SCRIPT))
    edit = edit_of(CONFIGS["x86"], read_source(str(path)), SetConfig(0, {"conv": ("float",)}), path=str(path))
    subprocess.run(["git", "apply"], input=edit.diff(saving.name).encode(), check=True)
    assert path.read_bytes() == saving.data(FIXED)


def test_a_new_line_ends_like_the_one_that_it_follows(tmp_path):
    text = "# LF\nq = X86InductorQuantizer().set_global(config)\r\nprepare_pt2e(model, q)\n"
    line = 'q.set_module_name_qconfig("conv", None)\r\n'
    after = edit_of(CONFIGS["x86"], text, SetConfig(0, {"conv": ("float",)})).after
    assert after == text.replace("prepare", f"{line}prepare")


def test_links_and_modes_are_kept(tmp_path):
    edit = insertion(real := tmp_path / "real" / f"{'long' * 62}.py")
    real.chmod(0o751)
    (tmp_path / "folder").symlink_to("real")
    (link := tmp_path / "link.py").symlink_to(f"folder/{real.name}")
    deliver([FileEdit(str(link), edit.before, edit.edits)], as_patch=False)
    assert (link.is_symlink(), (tmp_path / "folder").is_symlink()) == (True, True)
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"a = 1\nb = 2\n", 0o751)


@pytest.fixture
def first(tmp_path):
    """An edit that could be written, ahead of one that cannot."""
    return insertion(tmp_path / "first.py")


def test_a_read_only_file(tmp_path, first):
    second = insertion(tmp_path / "second.py")
    os.chmod(second.path, 0o444)
    assert_refused([first, second], tmp_path, "second.py is read-only")


def test_a_file_that_changed(tmp_path, first):
    second = insertion(tmp_path / "second.py")
    (tmp_path / "second.py").write_bytes(b"a = 1\r\n")
    assert_refused([first, second], tmp_path, "second.py changed")


def test_a_character_that_the_encoding_lacks(tmp_path, first):
    second = insertion(tmp_path / "second.py", b"# coding: latin-1\n", "層 = 1\n")
    assert_refused([first, second], tmp_path, "second.py is in iso-8859-1, which has no '層'")


def test_bytes_that_the_encoding_would_spell_in_another_way(tmp_path, first):
    second = insertion(tmp_path / "second.py", b"# coding: cp932\n# \x87\x90\n")
    assert_refused([first, second], tmp_path, "second.py would change outside the edit")


def test_no_room_for_the_second_file(tmp_path, first):
    second = insertion(tmp_path / "second.py", b"#" * (1 << 18) + b"\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 17, limits[1]))
    try:
        assert_refused([first, second], tmp_path, r"second.py could not be written \(File too large\)")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_first_file_is_put_back_if_the_second_cannot_be_replaced(tmp_path, first, monkeypatch):
    second, replace = insertion(tmp_path / "second.py"), os.replace

    def busy(source, destination):
        if destination.name == "second.py":
            raise OSError(errno.EBUSY, "a mount point")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", busy)
    assert_refused([first, second], tmp_path, "a mount point")


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_an_installed_file_also_through_a_link(tmp_path, first, folder):
    edit = insertion(tmp_path / "lib" / folder / "package" / "config.py")
    (tmp_path / "file.py").symlink_to(edit.path)
    (tmp_path / "vendor").symlink_to(f"lib/{folder}/package")
    for path in (edit.path, tmp_path / "file.py", tmp_path / "vendor" / "config.py"):
        edits = [first, FileEdit(str(path), edit.before, edit.edits)]
        assert_refused(edits, tmp_path, "is part of an installed package")


def test_what_counts_as_installed(tmp_path):
    assert is_installed(os.__file__)
    assert is_installed(pytest.__file__)
    assert not is_installed(sysconfig.get_path("stdlib") + "-mine/quantize.py")
    assert not is_installed(str(tmp_path / "my-packages" / "site-packages.py"))

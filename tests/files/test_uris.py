import os

import pytest

from qdqlint.server.uris import FolderUris, path_of, unresolved_path


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("file:///c%3A/My%20Models/q.py", r"C:\My Models\q.py"),
        ("file:///c%3a/q.py", r"C:\q.py"),
        ("file:///C:/q.py", r"C:\q.py"),
        ("file:/c:/q.py", r"C:\q.py"),
        ("file:///c:", "C:\\"),
        ("FILE://localhost/d:/100%25/%F0%9F%99%82.py", r"D:\100%\🙂.py"),
        ("file://server/share/c%24/q.py", r"\\server\share\c$\q.py"),
        ("file:////server/share/q.py", r"\\server\share\q.py"),
        ("file://wsl%24/Ubuntu/q.py", r"\\wsl$\Ubuntu\q.py"),
        ("untitled:Untitled-1", None),
    ],
)
def test_windows(uri, path):
    assert unresolved_path(uri, windows=True) == path


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("file:///a%20b/100%2525/%23%3F;x.py", "/a b/100%25/#?;x.py"),
        ("file:///größe/a b.py", "/größe/a b.py"),
        ("file://localhost/q.py", "/q.py"),
        ("file:///C%3A/q.py", "/C:/q.py"),
        ("file:///caf%E9.py", os.fsdecode(b"/caf\xe9.py")),
        ("file:///a%00.py", None),
        ("file://server/q.py", None),
        ("git:/q.py?ref", None),
    ],
)
def test_posix(uri, path):
    assert unresolved_path(uri, windows=False) == path


def test_a_folder_is_spelled_as_the_editor_spelled_it(tmp_path):
    (real := tmp_path.resolve() / "real" / "c:").mkdir(parents=True)
    (tmp_path / "link").symlink_to(real.parent)
    folder_uris, link, file = FolderUris(), (tmp_path / "link").as_uri(), str(real / "a b%.py")
    assert folder_uris.uri(file) == (real / "a b%.py").as_uri()
    folder_uris.learn(f"{link}/c%3a/")
    assert folder_uris.uri(file) == f"{link}/c%3a/a%20b%25.py"
    assert path_of(folder_uris.uri(file)) == file
    assert folder_uris.uri(str(real.parent / "other.py")) == f"{link}/other.py"

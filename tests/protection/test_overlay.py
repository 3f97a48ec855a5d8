"""A script cannot tell the overlay from the disk: random file operations give the same on both."""

import json
import random
import shutil
import subprocess
import sys

import pytest

from tests.protection.systems import files_in

OPERATIONS = [
    "Path({a}).write_text({text})",
    "open({a}, 'a').write({text})",
    "open({a}, 'r+').write({text})",
    "open({a}, 'x').name",
    "open({a}, 'wb', buffering=0).name",
    "Path({a}).read_text()",
    "Path({a}).touch()",
    "os.mkdir({a})",
    "os.makedirs({a}, exist_ok=True)",
    "os.remove({a})",
    "os.rmdir({a})",
    "shutil.rmtree({a})",
    "os.replace({a}, {b})",
    "os.symlink(os.path.basename({a}), {b})",
    "shutil.copy2({a}, {b})",
    "os.truncate({a}, 1)",
    "os.path.isfile({a}) and os.chmod({a}, 0o750)",
    "sorted(os.listdir({a}))",
    "sorted(os.listdir(os.fsencode({a})))",
    "sorted((each.path, each.is_dir(), each.is_symlink()) for each in os.scandir({a}))",
    "[test({a}) for test in (os.path.exists, os.path.lexists, os.path.isdir, os.path.isfile)]",
    "os.path.relpath(os.path.realpath({a}))",
    "saved_atomically({a}, {text})",
    "inside({a}, {text})",
]
PLAYER = """
import json, os, shutil, sys, tempfile
from pathlib import Path
from qdqlint.worker.protection.overlay import Overlay
from qdqlint.worker.protection.redirect import Redirect
from tests.protection.systems import files_in

def saved_atomically(name, text):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write(text)
    try:
        os.replace(file.name, name)
    except OSError:
        os.remove(file.name)

def inside(folder, text):
    home = os.getcwd()
    os.chdir(folder)
    try:
        Path("a").write_text(text)
        return os.path.relpath(os.getcwd(), home), sorted(os.listdir()), sorted(os.listdir(".."))
    finally:
        os.chdir(home)

def result(operation):
    try:
        return repr(eval(operation))
    except OSError as error:
        return "failed"

root, scratch = sys.argv[1:]
if scratch:
    Redirect(Overlay(scratch, exempt=["/proc"]), lambda name, intent: None).install()
results = []
for number, operations in enumerate(json.load(sys.stdin)):
    os.chdir(f"{root}/{number}/project")
    steps = [(each, result(each)) for each in operations]
    results.append([*steps, repr(sorted(files_in("..", False).items()))])
json.dump(results, sys.stdout)
"""


def operations(chance):
    def path():
        start = chance.choice(["", "", "", "../outside/", "to_outside/", "d/../"])
        return repr(start + "/".join(chance.choices("abd", k=chance.choice([1, 1, 2, 3]))))

    return [
        each.format(a=path(), b=path(), text=repr(f"text {chance.random()}"))
        for each in chance.choices(OPERATIONS, k=40)
    ]


def played(games, root, scratch=""):
    command = [sys.executable, "-c", PLAYER, str(root), str(scratch)]
    done = subprocess.run(command, input=json.dumps(games), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("seed", [0, 1])
def test_random_operations(tmp_path, seed):
    chance, ours, real = random.Random(seed), tmp_path / "ours", tmp_path / "real"
    games = [operations(chance) for _ in range(40)]
    for number in range(len(games)):
        for name in ("project/a", "project/d/a", "project/d/d/b", "outside/b", "outside/d/a"):
            (file := ours / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(name)
        (ours / str(number) / "project/to_outside").symlink_to("../outside")
    shutil.copytree(ours, real, symlinks=True)
    before = files_in(ours)

    for redirected, expected in zip(
        played(games, ours, tmp_path / "scratch"), played(games, real), strict=True
    ):
        for step, expected_step in zip(redirected, expected, strict=True):
            assert step == expected_step
    assert files_in(ours) == before
    assert files_in(real, with_times=False) != files_in(ours, with_times=False)

"""Finding the scripts of a file before any of them has run."""

import os

import pytest

from qdqlint.session.script_search import ScriptSearch

NET = "class Net:\n    pass\n"
CONVERT = "\nconvert_pt2e(prepared)\n"
HELPER = "def shrink(model):\n    return convert_pt2e(model)\n"
LAYOUTS = {
    "beside": ({"model.py": NET, "q.py": f"import model{CONVERT}", "other.py": CONVERT}, ["q.py"]),
    "a namesake in another folder": (
        {
            "a/model.py": NET,
            "b/model.py": NET,
            "a/q.py": f"import model{CONVERT}",
            "b/q.py": f"import model{CONVERT}",
        },
        ["a/q.py"],
    ),
    "through a package": (
        {
            "src/nets/model.py": NET,
            "src/nets/__init__.py": "from .model import Net\n\ndef build():\n    return Net()",
            "tools/q.py": f"from nets import build{CONVERT}",
            "tools/unrelated.py": f"import model{CONVERT}",
        },
        ["tools/q.py"],
    ),
    "a package that only gathers names": (
        {"nets/model.py": NET, "nets/__init__.py": "from .model import Net", "q.py": "import nets\nrun()"},
        ["q.py"],
    ),
    "not the one that trains": (
        {"model.py": NET, "train.py": "import model\nfit()", "q.py": f"import model{CONVERT}"},
        ["q.py"],
    ),
    "a model with a test of its own": (
        {"model.py": f"{NET}if __name__ == '__main__':\n    Net()", "q.py": f"import model{CONVERT}"},
        ["q.py"],
    ),
    "a helper that converts": (
        {"helper.py": HELPER, "main.py": "from helper import shrink\ndef load(): ...\nsmall = shrink(1)"},
        ["main.py"],
    ),
    "a script that converts through a helper": (
        {"main.py": "import helper\nhelper.shrink(1)", "helper.py": HELPER, "q.py": f"import main{CONVERT}"},
        ["main.py"],
    ),
    "a script of a library that is not known": ({"main.py": f"{NET}small = tool.shrink(Net())"}, ["main.py"]),
    "a recipe": ({"r.yaml": "a: 1", "q.py": "oneshot(recipe='r.yaml')", "other.py": CONVERT}, ["q.py"]),
    "an environment": ({"model.py": NET, "env/pyvenv.cfg": "", "env/q.py": f"import model{CONVERT}"}, []),
    "only an import": ({"main.py": "import tool.run"}, ["main.py"]),
    "no code": ({"notes.md": "# Notes"}, []),
}
"""The first file is the one that the user has open."""


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scripts_for_a_file(tmp_path, layout):
    files, expected = LAYOUTS[layout]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = ScriptSearch(str(tmp_path)).scripts_for(str(tmp_path / next(iter(files))))
    assert [os.path.relpath(each, tmp_path) for each in found] == expected

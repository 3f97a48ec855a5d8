import subprocess
import sys

import pytest

from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.imports import add_imports
from qdqlint.source.text import Source


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from lib import a, z\n", "from lib import a, m, z\n"),
        ("from lib import a  # why\n", "from lib import a, m  # why\n"),
        ("from lib import (\n    a,\n)\n", "from lib import (\n    a,\n    m,\n)\n"),
        ("from lib import (\n    z,\n)\n", "from lib import (\n    m,\n    z,\n)\n"),
        ("from lib import a, \\\n    b\n", "from lib import a, \\\n    b, m\n"),
        ("from lib import a, \\\n    z\n", "from lib import a, \\\n    m, z\n"),
        ("#!/bin/python\n# coding: latin-1\n", "#!/bin/python\n# coding: latin-1\nfrom lib import m\n"),
        ("from lib import m\n", "from lib import m\n"),
        ("import os\n\nimport torch\n", "import os\n\nimport torch\nfrom lib import m\n"),
        ('"""Doc."""\n', '"""Doc."""\nfrom lib import m\n'),
    ],
)
def test_an_import_joins_its_kin(before, after):
    file = EditableFile("", source := Source(f"{before}use(m)\n"))
    add_imports(file, [Import("lib", "m")], source.tree.body[-1])
    assert file.finish().after == f"{after}use(m)\n"


def check_import_order(text):
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "I", "-"]
    subprocess.run(ruff, input=text, text=True, check=True)


@pytest.mark.parametrize("template", ["from lib import {}\n", "from lib import (\n    {},\n)\n"])
def test_sorted_imports_stay_sorted_for_ruff(template):
    gap = ",\n    " if "(" in template else ", "
    source = Source(template.format(gap.join(["Int8Config", "quantize_"])) + "\nuse()\n")
    file, names = EditableFile("", source), ["PerGroup", "FqnToConfig", "zeros", "W4", "FXMode", "convert"]
    add_imports(file, [Import("lib", name) for name in names], source.tree.body[-1])
    after = file.finish().after
    assert len(Source(after).tree.body[0].names) == 8
    check_import_order(after)


def test_new_lines_of_imports_are_where_ruff_wants_them():
    source = Source('"""Doc."""\n\nimport timm\nfrom lib.a.z import convert\nfrom other import v2\n\nuse()\n')
    file = EditableFile("", source)
    wanted = [
        Import("dataclasses"),
        Import("itertools", "islice"),
        Import("lib.a", "A"),
        Import("lib.b", "B"),
    ]
    add_imports(file, wanted, source.tree.body[-1])
    after = file.finish().after
    assert len(Source(after).tree.body) == len(source.tree.body) + len(wanted)
    check_import_order(after)

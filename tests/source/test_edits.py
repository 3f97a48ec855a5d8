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

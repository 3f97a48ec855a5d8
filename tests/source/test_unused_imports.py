import pytest

from qdqlint.source.edits import edit_between
from qdqlint.source.unused_imports import without_unused_imports


def edited(imports, exported=()):
    edit = edit_between("quantize.py", f"{imports}\nrun(Old())\n", f"{imports}\nrun(New())\n")
    return without_unused_imports(edit, exported.__contains__).after.removesuffix("\nrun(New())\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from ao import New, Old, run", "from ao import New, run"),
        ("from ao import New, Old", "from ao import New"),
        ("from ao import Other as Old, Unused", "from ao import Unused"),
        ("from ao import (\r\n    Old,\r\n    run,\r\n)", "from ao import (\r\n    run,\r\n)"),
        (
            "from ao import (\n    run,  # why\n    New,\n    Old,\n)",
            "from ao import (\n    run,  # why\n    New,\n)",
        ),
        ("from ao import (\n    Old,  # why\n    run,\n)", "# why\nfrom ao import (\n    run,\n)"),
        ("import ao\nfrom ao.configs import Old", "import ao"),
    ],
)
def test_the_import_that_an_edit_leaves_unused_goes(before, after):
    assert edited(before) == after


@pytest.mark.parametrize(
    "imports",
    [
        "from ao import New, Old\n__all__ = ['Old']",
        "from ao import New, Old\n# run(Old())",
        "from ao import New, Old  # noqa: F401",
        "import ao\nfrom registering import Old",
        "import ao\ntry:\n    from ao import Old\nexcept ImportError:\n    pass",
    ],
)
def test_it_stays_where_it_may_still_matter(imports):
    assert edited(imports) == imports


def test_it_stays_for_another_file():
    assert edited("from ao import New, Old", exported=("Old",)) == "from ao import New, Old"

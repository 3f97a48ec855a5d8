"""The patterns of `ignore-changes` match as a shell's do, in any case."""

import fnmatch
import itertools

from qdqlint.session.freshness.ignored import IgnoredChanges

PATTERNS = ("Data", "da*", "*TA", "*", "*at*", "d?ta", "[cd]ata", "d*a", "data**", "da[", "a.b")
NAMES = ("data", "DATA", "dat", "xdata", "datax", "da", "da[", "a.b", "axb", "d*a")


def test_each_form_of_pattern_matches_as_fnmatch_does(tmp_path):
    for pattern, name in itertools.product(PATTERNS, NAMES):
        ignored = IgnoredChanges(str(tmp_path), [pattern, f"${pattern}"], str(tmp_path / "cache"))
        expected = fnmatch.fnmatchcase(name.lower(), pattern.lower())
        found = ignored.has_path(str(tmp_path / name)), ignored.has_variable(name)
        assert found == (expected, expected), (pattern, name)

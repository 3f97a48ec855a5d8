import re

import pytest

from qdqlint import rules
from qdqlint.settings import CODES, Settings, SettingsError, load


def test_the_nearest_table_counts_and_its_paths_start_beside_it(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "pyproject.toml").write_text("[project]\nname = 'other'\n")
    table = "\ufeff[tool.qdqlint]\r\nsqnr-threshold-db = 25\r\ninputs = 'data.py:batches'\r\n"
    (tmp_path / "pyproject.toml").write_bytes(table.encode())
    assert load(tmp_path / "inner" / "quantize.py") == Settings(25, inputs=f"{tmp_path / 'data.py'}:batches")


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"sqnr-treshold-db": 1}, "did you mean `sqnr-threshold-db`"),
        ({"batches": "many"}, "must be a whole number, not 'many'"),
        ({"batches": True}, "must be a whole number"),
        ({"batches": 0}, "must be above 0"),
        ({"run-on-save": "yes"}, '"auto" or "always" or "never"'),
        ({"args": "--fast"}, "a list of strings"),
        ({"ignore": ["low-snr"]}, "did you mean `low-sqnr`"),
        ({"metric": "accuracy"}, "file.py:function"),
    ],
)
def test_a_mistake_is_named(tmp_path, table, complaint):
    with pytest.raises(SettingsError, match=complaint):
        Settings().overridden(table, "here", tmp_path)


def test_every_rule_can_be_ignored_by_its_code():
    assert set(CODES) == set(rules.RULES)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[tool.qdqlint]\nbatchs = 2", "unknown setting `batchs`; did you mean `batches`?"),
        ("[tool.qdqlint]\nTIMEOUT = 2", "did you mean `timeout-s`?"),
        ("[tool.qdqlint]\nrun-on-save = 'allways'", "did you mean `always`?"),
        ("[tool.qdqlint]\nsqnr-threshold-db = nan", "must be a finite number"),
        ("[tool.qdqlint]\nmin-sqnr-db = 20", "did you mean `expect.min-sqnr-db`?"),
        ("[tool.qdqlnt]\nbatches = 2", "`[tool.qdqlnt]`; did you mean `[tool.qdqlint]`?"),
        ("[tool.QDQLint]\nbatches = 2", "did you mean `[tool.qdqlint]`?"),
        ("[tools.qdqlint]\nbatches = 2", "did you mean `[tool.qdqlint]`?"),
        ("[qdqlint]\nbatches = 2", "did you mean `[tool.qdqlint]`?"),
        ("[tool.qdqlint.expects]\nmin-sqnr-db = 2", "did you mean `expect`?"),
        ("[tool.qdqlint.expect]\nmin-snr-db = 2", "did you mean `min-sqnr-db`?"),
        ("[tool.qdqlint.expect]\nbatches = 2", "`batches`, which belongs above that table"),
        ("[tool.qdqlint.expect.edge]\noperator = {}", "`edge.operator`; did you mean `operators`?"),
        ("[tool.qdqlint.expect.edge.operators]\nadd = { at-lest = 1 }", "bounds are `at-least` and"),
        ("[tool.qdqlint.profile.small]\nbatches = 2", "did you mean `profiles`?"),
        ("[tool.qdqlint.profiles.small]\nscrpt = 'a.py'", "`scrpt`; did you mean `script`?"),
        ("[tool.qdqlint.profiles.small]\narg = []", "`small`: unknown setting `arg`; did you mean `args`?"),
        ("[tool.qdqlint.profiles.a.expect]\nedg = {}", "did you mean `edge`?"),
        ("[tool.qdqlint]\nprofile = 'smal'\n[tool.qdqlint.profiles.Small]", "did you mean `Small`?"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_the_nearest_valid_word(tmp_path, text, complaint):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(SettingsError, match=re.escape(complaint)):
        load(tmp_path / "quantize.py").for_script("quantize.py")


def test_what_only_resembles_a_mistake_is_none(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.dlint]\n[tool.djlint]\n[tool.pylint]\n[project]\n")
    assert load(tmp_path / "quantize.py") == Settings()
    table = {"expect": {"edge": {"operators": {"aten": {"atleast_1d": {"default": 1}}}}}}
    assert Settings().overridden(table, "here", tmp_path).expect.counts[0].name == "aten.atleast_1d.default"


def test_a_file_in_utf_16_is_told_what_it_has_to_be(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.qdqlint]\n", encoding="utf-16")
    with pytest.raises(SettingsError, match="must be saved as UTF-8"):
        load(tmp_path / "quantize.py")

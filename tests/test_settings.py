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

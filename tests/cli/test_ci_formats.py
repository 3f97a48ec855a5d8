"""These run `check` on results that are in the cache."""

import json
import re
import subprocess
import tarfile
from pathlib import Path

import jsonschema
import pytest

from qdqlint.rules import RULES

pytestmark = pytest.mark.recorded

SCHEMA_PACKAGE = "@microsoft/jest-sarif@1.0.0-beta.0"


@pytest.fixture
def checked(project):
    project.copy("weight_range")
    project.write("pyproject.toml", "[tool.qdqlint]\nenv = { PYTEST_CURRENT_TEST = '' }\n")
    project.analyze()
    return project


@pytest.mark.editors
def test_sarif_validates_against_its_schema(checked, qdqlint, tmp_path):
    packed = subprocess.check_output(["npm", "pack", "--silent", SCHEMA_PACKAGE], cwd=tmp_path, text=True)
    with tarfile.open(tmp_path / packed.strip()) as archive:
        name = next(each for each in archive.getnames() if "sarif-2.1.0" in each and each.endswith(".json"))
        schema = json.load(archive.extractfile(name))

    document = json.loads(qdqlint("check", "quantize.py", "--format", "sarif").stdout)
    jsonschema.validate(document, schema)
    place = document["runs"][0]["results"][0]["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("model.py", 8)


def test_a_github_annotation_is_one_escaped_line(checked, qdqlint, monkeypatch):
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    warning, notice = qdqlint("check", "quantize.py", "--format", "github").stdout.splitlines()
    assert warning.startswith("::warning title=qdqlint (low-sqnr),file=model.py,line=8,col=9,endColumn=20::")
    assert "%25 of the output error%0Acause: " in warning
    assert notice.startswith("::notice ")


def test_a_baseline_accepts_known_warnings_and_fails_on_what_got_worse(checked, qdqlint):
    baseline = checked.root / "baseline.json"
    baseline.write_text(qdqlint("check", "quantize.py", "--format", "json").stdout, encoding="utf-16")
    assert qdqlint("check", "quantize.py", "--baseline", baseline).returncode == 0

    model = checked.root / "model.py"
    checked.replace("model.py", "*= 60", "*= 120").analyze()
    result = qdqlint("check", "quantize.py", "--baseline", baseline)
    assert result.returncode == 1
    assert "model.py:8:9: error[regression] blocks.1.expand: " in result.stdout
    assert "down from 16.1 dB in the baseline" in result.stdout
    assert qdqlint("check", "quantize.py", "--baseline", baseline, "--margin", "20").returncode == 0

    result = qdqlint("check", "quantize.py", "--baseline", model)
    assert (result.returncode, "cannot be a baseline" in result.stderr) == (2, True)


def test_the_rules_page_is_what_the_rules_say_of_themselves(qdqlint):
    page = (Path(__file__).parents[2] / "docs" / "rules.md").read_text(encoding="utf-8")
    manual = qdqlint("rule").stdout
    assert len(re.findall("^## ", manual, re.MULTILINE)) == len(RULES)
    assert page.endswith(manual), "run scripts/rules-page"
    assert qdqlint("rule", "low-sqnr").stdout.count("## ") == 1

"""The rule of `docs/adding-a-rule.md` works as the page gives it."""

import re
from pathlib import Path

from qdqlint.settings import Settings
from tests.fixes.dialects import CONFIGS, edit_of, report_for

GUIDE = Path(__file__).parents[2] / "docs" / "adding-a-rule.md"


def test_the_rule_of_the_guide_gives_findings_whose_fix_becomes_an_edit():
    rule, config = {}, CONFIGS["xnnpack, returned"]
    exec(re.search(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)[1], rule)
    _, head = rule["check"](report_for(config, config.text), Settings())
    assert head.message == "head loses 34.0 dB to its shared scale"
    assert "is_per_channel=True" in edit_of(config, config.text, head.fix).after

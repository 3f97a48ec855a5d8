"""A user's script with the files beside it, as text."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

CASES = Path(__file__).resolve().parent / "cases"
MAIN = "quantize.py"


@dataclass(frozen=True)
class Script:
    """`files` maps names to texts, and `variable` names the quantized model."""

    files: dict[str, str]
    variable: str = "quantized"

    @classmethod
    def of_case(cls, name: str, *helpers: str, variable: str = "quantized") -> Script:
        paths = {MAIN: CASES / f"{name}.py"} | {each: CASES / each for each in helpers}
        return cls({name: path.read_text() for name, path in paths.items()}, variable)

    def edited(self, old: str, new: str, imports: str = "") -> Script:
        text = self.files[MAIN]
        if text.count(old) != 1:
            raise ValueError(f"the script must have {old!r} exactly once")
        return replace(self, files=self.files | {MAIN: imports + text.replace(old, new)})

    def write(self, folder: Path) -> Path:
        for name, text in self.files.items():
            (folder / name).write_text(text)
        return folder / MAIN

    def as_now_in(self, folder: Path) -> Script:
        return replace(self, files={path.name: path.read_text() for path in sorted(folder.glob("*.py"))})

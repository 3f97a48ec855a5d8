"""Where the user began and completed a config object, and the rules that they gave it on the way."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from qdqlint.report import ConfigSource, Location

R = TypeVar("R")


@dataclass
class ConfigHistory(Generic[R]):
    built: Location | None = None
    completed: Location | None = None
    rules: list[R] = field(default_factory=list)

    def copy(self) -> ConfigHistory[R]:
        return dataclasses.replace(self, rules=list(self.rules))

    def source(self, dialect: str, used: Location | None) -> ConfigSource:
        return ConfigSource(dialect, self.built, self.completed, used)

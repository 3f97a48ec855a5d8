"""`[tool.qdqlint]` in `pyproject.toml`, with the editor's settings and the flags laid over it."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from qdqlint import expectations
from qdqlint.expectations import Expectations, read_expectations
from qdqlint.misspellings import SURELY_MEANT, did_you_mean, nearest
from qdqlint.printable import printable
from qdqlint.report import weight_formats
from qdqlint.report.baseline import BaselineConversion
from qdqlint.report.lowering import Tolerance
from qdqlint.report.messages import MEASURES, Measure, MeasureSettings
from qdqlint.report.serialization import MalformedError, from_plain

CODES = (
    "low-sqnr",
    "model-changed",
    "non-finite",
    "missing-qconfig",
    "unshadowable-op",
    "unused-override",
    "bad-calibration",
    "calibration-mismatch",
    "weak-calibration",
    "not-delegated",
    "stage-mismatch",
    "expectation-failed",
    "regression",
    "script-error",
)
_FUNCTIONS = ("inputs", "metric", "candidates", "loss")


class SettingsError(Exception):
    """A setting is unknown or has an impossible value."""


class WrittenPath(str):
    """An absolute path on this machine that remembers its spelling, which a launcher's side reads anew."""

    written: str


@dataclass(frozen=True, slots=True)
class Profile:
    """One way to run a script."""

    script: str | None = None
    table: dict[str, Any] = field(default_factory=dict)
    """The settings that it lays over the others, checked and with absolute paths."""


@dataclass(frozen=True, slots=True)
class Settings:
    """Every setting, with its default. A field's key is its name with hyphens."""

    sqnr_threshold_db: float = 20.0
    negligible_impact: float = 0.05
    ignore: tuple[str, ...] = ()
    baseline_margin_db: float = 0.5
    baseline: tuple[BaselineConversion, ...] = ()
    """From `check --baseline`. It is no key of the table."""
    expect: Expectations = field(default_factory=Expectations)

    python: str | None = None
    cwd: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    timeout_s: float = 3600.0
    memory_limit_mb: int | None = None
    run_on_save: Literal["auto", "always", "never"] = "auto"
    allow_writes: bool = False
    ignore_changes: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    path_map: dict[str, str] = field(default_factory=dict)
    torchrun: tuple[str, ...] | None = None

    batches: int = 8
    """0 stands for `"all"`."""
    measures: tuple[Measure, ...] = MEASURES
    weight_formats: tuple[str, ...] = ()
    inputs: str | None = None
    metric: str | None = None
    metric_goal: Literal["max", "min"] = "max"
    candidates: str | None = None
    loss: str | None = None
    atol: float = Tolerance().atol
    rtol: float = Tolerance().rtol
    qtol: float = Tolerance().qtol

    inlay_hints: bool = True
    profile: str | None = None
    profiles: dict[str, Profile] = field(default_factory=dict)

    def profiles_of(self, script: str) -> list[str]:
        return [name for name, profile in self.profiles.items() if profile.script in (None, script)]

    def for_script(self, script: str) -> Settings:
        """With the chosen profile laid over, or else the first one that names this script."""
        if self.profile and self.profile not in self.profiles:
            raise SettingsError(
                f"there is no profile `{self.profile}`{did_you_mean(self.profile, self.profiles)}"
            )
        own = (name for name, profile in self.profiles.items() if profile.script == script)
        name = self.profile if self.profile in self.profiles_of(script) else next(own, None)
        table = self.profiles[name].table if name else {}
        changed = dataclasses.replace(self, **table)
        return dataclasses.replace(changed, profile=name, env=self.env | changed.env)

    @property
    def measuring(self) -> MeasureSettings:
        tolerance = Tolerance(self.atol, self.rtol, self.qtol)
        functions = self.inputs, self.metric, self.candidates, self.loss
        return MeasureSettings(self.batches, *functions, tolerance, self.measures, self.weight_formats)

    def overridden(self, table: Mapping[str, Any], origin: str, base: Path) -> Settings:
        """These settings with `table` over them. Its relative paths start at `base`."""
        changes = _fields(table, origin, base)
        profiles = self.profiles | changes.pop("profiles", {})
        return dataclasses.replace(self, **changes, profiles=profiles)


_HINTS = {name: hint for name, hint in typing.get_type_hints(Settings).items() if name != "baseline"}
_KEYS = [name.replace("_", "-") for name in _HINTS]


def _fields(table: Mapping[str, Any], origin: str, base: Path, *other_keys: str) -> dict[str, Any]:
    """The checked values of a table, by the names of their fields."""
    fields = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _HINTS:
            known = (*_KEYS, *(f"expect.{each}" for each in expectations.KEYS), *other_keys)
            raise SettingsError(f"{origin}: unknown setting `{printable(key)}`{did_you_mean(key, known)}")
        try:
            fields[name] = (
                _profiles(value, origin, base) if name == "profiles" else _parsed(name, value, base)
            )
        except ValueError as error:
            raise SettingsError(f"{origin}: `{key}` {error}") from None
    return fields


def load(script: Path) -> Settings:
    """The settings of the nearest `pyproject.toml` above `script` that has any."""
    # Not at the top: `compare` reads this module in the user's interpreter, which may have no tomli.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    for folder in script.parents:
        file = folder / "pyproject.toml"
        if not file.is_file():
            continue
        try:
            document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
            table = document.get("tool", {}).get("qdqlint")
        except UnicodeError:
            raise SettingsError(f"{file}: TOML must be saved as UTF-8, and this is not") from None
        except (OSError, ValueError, AttributeError) as error:
            raise SettingsError(f"{file}: {error}") from None
        if isinstance(table, dict):
            return Settings().overridden(table, str(file), folder)
        if table is not None:
            raise SettingsError(f"{file}: `tool.qdqlint` must be a table")
        if header := _mistyped_header(document):
            raise SettingsError(f"{file}: unknown table `[{header}]`; did you mean `[tool.qdqlint]`?")
    return Settings()


def _mistyped_header(document: Mapping[str, Any]) -> str | None:
    """Its settings would be passed over in silence."""
    for outer, table in document.items():
        if nearest(outer, ["qdqlint"], SURELY_MEANT):
            return outer
        for inner in table if isinstance(table, dict) and nearest(outer, ["tool"], SURELY_MEANT) else ():
            if nearest(inner, ["qdqlint"], SURELY_MEANT):
                return f"{outer}.{inner}"
    return None


def project_root(script: Path) -> Path:
    marked = (f for f in script.parents if (f / "pyproject.toml").is_file() or (f / ".git").exists())
    return next(marked, script.parent)


def _profiles(tables: Any, origin: str, base: Path) -> dict[str, Profile]:
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise ValueError("must be a table of tables")
    profiles = {}
    for name, table in tables.items():
        script, rest = table.get("script"), {key: value for key, value in table.items() if key != "script"}
        if not isinstance(script, str | None) or {"profile", "profiles"} & rest.keys():
            raise ValueError(
                f"has a profile `{name}` whose `script` is no path, or that names other profiles"
            )
        fields = _fields(rest, f"{origin}, profile `{name}`", base, "script")
        profiles[name] = Profile(script and os.path.realpath(base / script), fields)
    return profiles


def _parsed(name: str, value: Any, base: Path) -> Any:
    if name == "expect":
        if isinstance(value, dict) and (misplaced := [key for key in value if key in _KEYS]):
            raise ValueError(f"has the setting `{misplaced[0]}`, which belongs above that table")
        return read_expectations(value)
    if name == "profile" and isinstance(value, dict):
        raise ValueError("must be a profile's name, not a table; did you mean `profiles`?")
    if name == "batches" and isinstance(value, str):
        if value != "all":
            raise ValueError(f'must be a whole number, not {value!r}; "all" takes every batch')
        return 0
    if name == "measures" and isinstance(value, list | tuple):
        if unknown := [str(each) for each in value if each not in MEASURES]:
            raise ValueError(f"names the unknown measure `{unknown[0]}`{did_you_mean(unknown[0], MEASURES)}")
        return tuple(each for each in MEASURES if each in value)
    hint = _HINTS[name]
    try:
        parsed = getattr(from_plain(Settings, {name: value}), name)
    except MalformedError:
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        raise ValueError(
            f"must be {_expected(hint)}, not {value!r}{did_you_mean(str(value), choices)}"
        ) from None
    if isinstance(value, bool) != (hint is bool):
        raise ValueError(f"must be {_expected(hint)}, not {value!r}")
    if parsed is None:
        return None
    if name == "sqnr_threshold_db" and not math.isfinite(parsed):
        raise ValueError(f"must be a finite number, not {value!r}")
    if name in ("batches", "timeout_s", "memory_limit_mb") and not parsed > 0:
        raise ValueError(f"must be above 0, not {value!r}")
    if name in ("baseline_margin_db", "atol", "rtol", "qtol") and not parsed >= 0:
        raise ValueError(f"must be 0 or more, not {value!r}")
    if name == "negligible_impact" and not 0 <= parsed <= 1:
        raise ValueError(f"must lie between 0 and 1, not {value!r}")
    if name == "ignore" and (unknown := [code for code in parsed if code not in CODES]):
        raise ValueError(f"names the unknown code `{unknown[0]}`{did_you_mean(unknown[0], CODES)}")
    if name == "weight_formats":
        return _weight_formats(parsed)
    if name in _FUNCTIONS:
        file, _, function = parsed.rpartition(":")
        if not file.endswith(".py") or not function.isidentifier():
            raise ValueError(f'must look like "file.py:function", not {value!r}')
        return f"{_absolute(file, base)}:{function}"
    if name == "cwd" or (name == "python" and os.path.dirname(parsed)):
        path = WrittenPath(_absolute(parsed, base))
        path.written = parsed
        return path
    if name in ("launcher", "torchrun") and not all(word and "\0" not in word for word in parsed):
        raise ValueError(f"must be a list of words, none of them empty, not {value!r}")
    if name == "launcher" and parsed and os.path.dirname(parsed[0]):
        return (_absolute(parsed[0], base), *parsed[1:])
    if name == "path_map":
        if relative := [remote for remote in parsed.values() if not remote.startswith("/")]:
            raise ValueError(f"must lead to absolute paths, not {relative[0]!r}")
        return {os.path.realpath(_absolute(local, base)): remote for local, remote in parsed.items()}
    return parsed


def _weight_formats(written: Iterable[str]) -> tuple[str, ...]:
    """Sorted, so that another order does not make the results stale."""
    names = sorted({each.strip().lower() for each in written})
    if unknown := [each for each in names if not weight_formats.NAME.fullmatch(each)]:
        examples = "int8, int8-channel, int4-g32 or int4-g128-asymmetric"
        raise ValueError(f"names the unknown format `{printable(unknown[0])}`; write one as {examples}")
    return tuple(names)


def _absolute(path: str, base: Path) -> str:
    # Links stay unresolved: a virtual environment's python is one.
    return os.path.abspath(base / os.path.expanduser(path))


def _expected(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if type(None) in arguments:
        return _expected(arguments[0])
    if origin is Literal:
        return " or ".join(f'"{choice}"' for choice in arguments)
    kinds = {float: "a number", int: "a whole number", str: "a string", bool: "true or false"}
    containers = {tuple: "a list of strings", dict: "a table of strings"}
    return containers.get(origin) or kinds[hint]

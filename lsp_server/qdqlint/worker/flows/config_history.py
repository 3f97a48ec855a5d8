"""How the script built a config object: where, and with which overrides."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qdqlint.report import ConfigSource, Location
from qdqlint.report.conversion import Scope
from qdqlint.worker import capture
from qdqlint.worker.capture.conversion import CapturedConversion
from qdqlint.worker.capture.usercode import user_location
from qdqlint.worker.flows.string_locations import StringLocations


@dataclass(frozen=True, eq=False)
class RecordedOverride:
    """A setter's call, such as `set_module_name(key, config)`, or an assignment. A None config excludes."""

    scope: Scope
    key: Any
    config: Any
    location: Location | None
    quantizer: Any = None
    """In PT2E, the one that holds it."""
    is_default: bool = False
    """In FX, whether it came with one of torch's default mappings."""
    is_replaced: bool = False

    def sets_the_same_as(self, other: RecordedOverride) -> bool:
        return self.quantizer is other.quantizer and (self.scope, self.key) == (other.scope, other.key)


@dataclass
class ConfigHistory:
    """The run's fact about a config object: the lines that began and completed it, and its setter calls."""

    built: Location | None = None
    completed: Location | None = None
    overrides: tuple[RecordedOverride, ...] = ()
    read: int = 0
    """How many of the overrides it had when a library last read it."""

    def for_copy(self) -> ConfigHistory:
        return dataclasses.replace(self)

    def source(self, dialect: str, used: Location | None) -> ConfigSource:
        """For a config that is being handed to its library."""
        self.read = len(self.overrides)
        return ConfigSource(dialect, self.built, self.completed, used)

    def unread(self) -> tuple[Location, ...]:
        """The lines that have changed the config since."""
        return tuple(dict.fromkeys(each.location for each in self.overrides[self.read :] if each.location))


def with_late_config(captured: CapturedConversion, history: ConfigHistory) -> CapturedConversion:
    """Notes the lines that changed a config between `prepare` and this conversion."""
    if not (calibration := captured.description.calibration):
        return captured
    calibration = dataclasses.replace(calibration, late_config=history.unread())
    description = dataclasses.replace(captured.description, calibration=calibration)
    return dataclasses.replace(captured, description=description)


def begin_history(config: object) -> None:
    location = user_location()
    capture.state().remember(config, ConfigHistory(location, location))


def recording_construction(run: capture.Listener, real: Any, config: object, /) -> Any:
    """A wrapper for a config's `__init__` or `__post_init__`."""
    begin_history(config)
    return real(config)


def history_of(config: object) -> ConfigHistory:
    """The history is empty for a config that was not seen being built."""
    return capture.state().fact(config, ConfigHistory) or ConfigHistory()


def key_locator(call: Location | None) -> Callable[[str], Location | None]:
    """Finds where `call` spells a string, or else the last line before it, or the only one that does."""
    strings = StringLocations(call)

    def locate(key: str) -> Location | None:
        if call is None:
            return None
        if found := strings.up_to_the_call(key):
            return call if found[-1].line == call.line else found[-1]
        return found[0] if len(found := strings.anywhere(key)) == 1 else call

    return locate

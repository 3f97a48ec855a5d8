"""What a library that quantizes a model in place has to tell us."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from qdqlint.report import Conversion, Layer, Location, QParams
from qdqlint.report.repairs import Repairs
from qdqlint.worker.capture.batches import BatchStore
from qdqlint.worker.flows.in_place.candidates import WeightCandidate
from qdqlint.worker.flows.in_place.layers import ModuleReader
from qdqlint.worker.flows.in_place.overrides import ModuleOverride, PlacedOverride, QuantizeCall
from qdqlint.worker.flows.in_place.pair import LayerPair
from qdqlint.worker.flows.in_place.snapshots import ModelSnapshot


class InPlaceLibrary(ModuleReader):
    """Describes such a library to `entry_points.wrap_entry_point`, which does the rest.

    A subclass sets `flow`, and implements `quantization`, `overrides` and `candidates`. The other members
    have defaults. One instance serves every call, so it keeps no data.
    """

    flow: str
    function = "quantize"
    """What the script calls, as the table of steps names it."""
    calibrates = False
    """Whether the model is run inside the call. Its batches are then kept, with `input_channels`."""
    narrow_range = False
    """Whether a symmetric grid leaves out its lowest integer, so that int4 goes from −7 to 7."""
    why_container = "it selects only the module that it names, not the layers inside"
    why_spared = "the library keeps it in float by default"

    def overrides(
        self, model: nn.Module, arguments: dict[str, Any], location: Location | None
    ) -> Sequence[ModuleOverride]:
        """The entries of the config of the call at `location`, the strongest first. Asked before the call.

        It may replace one of the `arguments`, so as to watch a callback of the user's. A library whose
        entries can only be read afterwards sets them in `complete`.
        """
        return ()

    def candidates(
        self, pair: LayerPair, layers: Sequence[Layer], custom: Mapping[str, Any]
    ) -> Iterable[WeightCandidate]:
        """Asked for every layer. `custom` are the configs of the `candidates` setting, by name."""
        raise NotImplementedError

    def spelling(self, pair: LayerPair, weight: QParams) -> str | None:
        """The config that rounds a layer's weight in this way, by min-max, and keeps its activations.

        Each one that the library has is a format for the planner.
        """
        return None

    def may_overwrite(self, arguments: Mapping[str, Any]) -> bool:
        """False only if this call never writes into a parameter. Then no copy is made ahead of it."""
        return True

    def recognizes(self, module: nn.Module) -> bool:
        """Whether this library has quantized it, maybe in another process. For `qdqlint.compare`."""
        return False

    def runnable(self, model: nn.Module) -> nn.Module:
        """The quantized model, or a copy where a call would change it for good, as by unpacking it."""
        return model

    def as_saved(self, model: nn.Module) -> nn.Module:
        """A runnable model, or a copy with the tensors that the library saves. Only their sizes count."""
        return model

    def complete(self, call: QuantizeCall, arguments: Mapping[str, Any], snapshot: ModelSnapshot) -> bool:
        """Notes what a call has done. False if it was only a step on the way to a quantized model."""
        snapshot.follow_swaps()
        call.changed = snapshot.keep_changes()
        return True

    def why_unselected(
        self, pair: LayerPair, pairs: Sequence[LayerPair], overrides: Sequence[PlacedOverride]
    ) -> str | None:
        """Why no override selects a float layer, if the user would expect one to."""
        return None

    def fake_quantized(self, root: nn.Module) -> nn.Module | None:
        """Under QAT, a copy of the model that was trained."""
        return None

    def repairs(self, calls: Sequence[QuantizeCall]) -> Collection[str]:
        """The keys of the repairs that `repair_quantized` can make after these calls."""
        return ()

    def own_repairs(
        self, conversion: Conversion, calls: Sequence[QuantizeCall], pairs: Sequence[LayerPair]
    ) -> Repairs:
        """The algorithms of the library itself that a fix can switch on, or why it cannot."""
        return conversion.repairs

    def amend(self, conversion: Conversion, calls: Sequence[QuantizeCall], batches: BatchStore) -> Conversion:
        """Adds what else the library knows, such as notes or how the calibration went."""
        return conversion

"""What every flow hands to the comparison: two models, their layers, and the sites that round."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Size, Tensor

from qdqlint.report import Candidate, Layer, QParams
from qdqlint.report.layer import Role
from qdqlint.worker.compare.tensors import Batch
from qdqlint.worker.compare.tokens import Signature

Quantize = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Site:
    """One tensor that is quantized, and so one source of noise."""

    layer: int
    """The index of the layer that it is charged to."""
    role: Role
    qparams: QParams
    quantize: Quantize | None = None
    channel_dim: int = -1
    shared_with: tuple[str, ...] = ()
    shared_observer: int | None = None
    """The same number for all the sites that one observer watches, where there are several."""

    def __getstate__(self) -> dict[str, Any]:
        """Other ranks are told what it is, and have a model of their own to apply it to."""
        return {**self.__dict__, "quantize": None}


@dataclass(frozen=True)
class Weight:
    """One quantized weight. Its two forms are loaded on demand, since a large model's may be on disk."""

    site: Site
    value: Callable[[], Tensor]
    stored: Callable[[], Tensor]
    """The quantized weight, dequantized."""


@dataclass(frozen=True)
class Call:
    """One execution of a layer in the float model. It stays usable after the pass."""

    layer: int
    inputs: tuple[Tensor, ...]
    output: Tensor
    alone: Callable[[], Tensor] | None = None
    """Runs the quantized layer on the float inputs."""
    rerun: Callable[[Sequence[Tensor], Tensor | None], Tensor] | None = None
    """Runs the float layer on other inputs, and with another weight if one is given."""
    input_sites: tuple[Site | None, ...] = ()
    output_site: Site | None = None
    kernel: Callable[[Sequence[Tensor]], Tensor] | None = None
    """Like `alone`, on other inputs. Only for a layer that runs as the library's own kernel."""

    def narrowed(self, part: Callable[[Tensor], Tensor]) -> Call:
        """The same call, of whose output only a `part` is seen. Its inputs stay whole."""
        alone, rerun = self.alone, self.rerun
        return replace(
            self,
            output=part(self.output),
            alone=(lambda: part(alone())) if alone else None,
            rerun=(lambda inputs, weight: part(rerun(inputs, weight))) if rerun else None,
            kernel=None,
        )


class PassHook:
    """Sees a float pass, and may change its values. This one changes nothing."""

    def noise(self, site: Site, value: Tensor, quantized: Callable[[], Tensor]) -> Tensor:
        """`value` would be `quantized()` if this site were switched on. The pass goes on with the result.

        Where the site rounds a tensor, nothing writes to `value` afterwards.
        """
        return value

    def call(self, layer: int, output: Tensor, describe: Callable[[], Call]) -> Tensor:
        return output


class Shadow(Protocol):
    """A copy of a layer that runs with a candidate qconfig."""

    @property
    def candidate(self) -> Candidate:
        """Its description; the figures are filled in later."""

    def run(self, call: Call) -> Tensor: ...


@dataclass(frozen=True)
class Ladder:
    """The formats that a weight could have. Each is min-max rounding by rows, or by groups within a row."""

    weight: Weight
    shape: Size
    """With the output channels first."""
    formats: Sequence[Candidate]
    least_scale: float


@dataclass
class Shadows:
    """All the shadows of one model, by the index of their layer."""

    by_layer: dict[int, list[Shadow]] = field(default_factory=dict)
    observe: Callable[[Call], None] | None = None
    """Shows a calibration call to the shadows' observers, if they have any."""
    ladders: dict[int, Ladder] = field(default_factory=dict)

    def narrow(self, keeps: Callable[[int, Candidate], bool]) -> None:
        """Drops the other formats of each layer's ladder, and the shadows that are the same configs."""
        for index, ladder in self.ladders.items():
            kept = tuple(each for each in ladder.formats if keeps(index, each))
            dropped = {each.spelling for each in ladder.formats if each.spelling and not keeps(index, each)}
            self.ladders[index] = replace(ladder, formats=kept)
            if shadows := self.by_layer.get(index):
                self.by_layer[index] = [each for each in shadows if each.candidate.spelling not in dropped]

    def keep_only(self, layer: int, key: str) -> None:
        self.ladders.pop(layer, None)
        if shadows := self.by_layer.get(layer):
            self.by_layer[layer] = [each for each in shadows if each.candidate.key == key]


class ModelPair(Protocol):
    """The float and the quantized model, with their layers matched. Each flow makes one.

    A pass never changes its batch, and starts from the same state every time.
    """

    @property
    def layers(self) -> Sequence[Layer]:
        """Described, but not yet measured."""

    @property
    def weights(self) -> Sequence[Weight]: ...

    @property
    def signature(self) -> Signature: ...

    def run_float(self, batch: Batch, hook: PassHook) -> Any:
        """Shows `hook` each site's value and each layer's output, and goes on with what it returns."""

    def run_quantized(self, batch: Batch, record: Callable[[int, Tensor], None]) -> Any:
        """Calls `record` with a layer's index and output, once for each of its calls."""

    def shadows(self, custom: dict[str, Any]) -> Shadows:
        """The flow's own candidates, and the user's qconfigs by name."""

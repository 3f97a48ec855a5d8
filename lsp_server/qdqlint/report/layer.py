"""One layer's figures, and the evidence that explains them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from qdqlint.report.candidate import Candidate
from qdqlint.report.distribution import Distribution
from qdqlint.report.figures import Error, QParams, noise_ratio
from qdqlint.report.location import Location
from qdqlint.report.losses import Losses
from qdqlint.report.output import Loss, WipedSlices

Role = Literal["input", "weight", "output"]
Obstacle = Literal["random", "data-dependent shape", "stateful", "control flow", "opaque"]

FLOAT = "float"
"""The key of the candidate that leaves a layer unquantized."""
FLOAT16 = "float16"
"""The key of the candidate with torch's float16 weights, whose input stays in float."""
CUSTOM = "custom:"
"""Starts the key of a candidate from the `candidates` setting. Its name follows."""
HISTOGRAM = "histogram"
"""The key of the candidate with the observer that torch gives activations by default."""
FUSE_NORM = "fuse-norm"
"""The key of the candidate that fuses a layer with the batch norm or the ReLU after it."""
FUSED_WITH = "fused with its "
"""Starts the name of that candidate. The kind of module follows."""
REDUCE_RANGE = "reduce-range"
"""The key of the candidate that gives activations 7 bits, so that no kernel saturates."""
COMPUTE_DTYPE = "compute-dtype"
"""The key of the candidate that has all layers compute in the model's own dtype, not in a narrower one."""


@dataclass(frozen=True, slots=True)
class Evidence:
    """The float values of one quantized tensor of a layer. Mask constants are left out of every figure."""

    role: Role
    qparams: QParams
    local_share: float = 0.0
    """Its estimated part in the layer's local error."""
    impact_share: float = 0.0
    """Its estimated part in the output error that is charged to the layer."""
    low: float = 0.0
    high: float = 0.0
    bulk: float = 0.0
    """99% of the values that are not zero are no larger than this."""
    channel_ratio: float = 1.0
    """The largest channel against the median one: by peak for a weight, by typical magnitude otherwise."""
    largest_channel: int = 0
    channels: int = 1
    clipped: float = 0.0
    """The fraction of values outside the quantized range."""
    clipping_share: float = 0.0
    """The part of this tensor's error that those values make."""
    mask: float | None = None
    """A mask constant or an infinity among the values."""
    producer: str | None = None
    """The layer that made this input."""
    shared_with: tuple[str, ...] = ()
    """Other layers whose outputs feed the same observer."""
    distribution: Distribution | None = None
    """None where the values are not all finite."""
    slice_ratio: float = 1.0
    """`channel_ratio` along dimension 1, for a tensor of three whose channels were taken to lie last."""
    largest_slice: int = 0


@dataclass(frozen=True, slots=True)
class NonFinite:
    """The first output of a layer that holds NaN or inf."""

    kind: Literal["NaN", "inf"]
    fraction: float
    dtype: str
    float_peak: float | None
    """The largest magnitude of the float model's output there. None if that is not finite either."""


@dataclass(frozen=True, slots=True)
class UnfusedNorm:
    """A batch norm that reads a layer's rounded output. Both figures are of the norm's output."""

    norm: str
    sqnr_db: float
    """With only the layer's output rounded."""
    fused_sqnr_db: float
    """With only the norm's own output rounded, as it is once the two are fused."""


@dataclass(frozen=True, slots=True)
class BareOp:
    """An op between the modules of an eager model, which harms its result since that gets no scale."""

    op: str
    location: Location | None
    scale_from: str | None = None
    """The layer whose scale the result keeps."""
    clips: bool = True
    """False if that scale is wide enough, but too coarse for another operand."""


@dataclass(frozen=True, slots=True)
class FilteredOut:
    """A layer that a filter function leaves in float, though it selects others of its kind."""

    override: int
    """The index of the filter among the conversion's overrides."""
    share: float
    """The layer's part of the weights of that kind."""
    width: int
    misfit_group_size: int | None
    """The config's group size, if it does not divide the width."""
    by_name: bool
    """Whether the filter may go by names."""


@dataclass(frozen=True, slots=True)
class CallOrder:
    """A call as a `QConfigMapping` counts it: the `index`th of `callee`, a dotted name, in `module`."""

    module: str
    callee: str
    index: int
    is_root: bool = True
    """False for an op that is fused into the layer."""


@dataclass(frozen=True, slots=True)
class Layer:
    """A module or an op of the float model that can be quantized, with its figures.

    `local` is its error on the float model's inputs, `propagated` includes the error of the layers before it,
    and `weight` is that of its weight alone. `impact` is its share of the error at the model's output, from 0
    to 1. A figure that was not measured is None.
    """

    fqn: str
    """The name of the module that owns the weight, or `module.op` for a functional op. It is unique."""
    op: str
    quantized: bool
    module: str = ""
    """The innermost module in which the op runs."""
    functional: bool = False
    """Whether the op is only one of the things that its module does."""
    fused: tuple[str, ...] = ()
    definition: Location | None = None
    library_definition: Location | None = None
    calls: tuple[Location, ...] = ()

    input_qparams: tuple[QParams, ...] = ()
    weight_qparams: QParams | None = None
    output_qparams: QParams | None = None
    weight_bytes: int = 0
    weight_count: int = 0
    """The number of its quantized weights."""
    macs: int = 0
    """Multiply-accumulates over the compared batches."""

    local: Error | None = None
    propagated: Error | None = None
    weight: Error | None = None
    impact: float | None = None
    alone_sqnr_db: float | None = None
    """The model's output with nothing quantized but what is charged to this layer."""
    alone_kl: float | None = None
    """The same as a KL divergence, for a language model."""
    alone_is_exact: bool = False
    planning_losses: Losses = field(default_factory=Losses)
    """What the layer alone does to the output, summed over the batches that plans are chosen on."""
    wipes: tuple[WipedSlices, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    input_peaks: tuple[float, ...] = ()
    """The largest magnitude of each input, where there are several."""
    call_peaks: tuple[float, ...] = ()
    """The largest magnitude of the output in each call, where one scale serves several."""
    non_finite: NonFinite | None = None
    """Only the first layer that puts out NaN or inf has it."""
    unfused_norm: UnfusedNorm | None = None
    unsaturated_sqnr_db: float | None = None
    """Where its kernel saturates, the local SQNR that the same integers give in exact arithmetic."""
    simulated_sqnr_db: float | None = None
    """The same, where its kernel is far off for another reason."""
    clipped_by: BareOp | None = None
    """The op that has clipped or coarsened an input on its way here."""
    tied_to: tuple[str, ...] = ()
    """The other layers that have the same weight in the float model."""
    fusible: tuple[str, ...] = ()
    """The modules that could be fused into it: a batch norm, a ReLU, or both."""
    candidates: tuple[Candidate, ...] = ()
    formats: tuple[Candidate, ...] = ()
    """More candidates for the weight, for the planner alone. Of their figures, only size and ratios hold."""
    input_group: str | None = None
    """The first of the sibling linear layers that read this one's input, which a runtime fuses."""

    readers: tuple[str, ...] = ()
    """Layers that would go on quantizing this one's output if it stopped doing so itself."""
    kernel_readers: tuple[str, ...] | None = None
    """In eager mode, the layers that need its output quantized. None if anything else may need that too."""
    quantizes_for_readers: bool = False
    """Whether the layer is quantized, but its output only because its readers ask for that."""
    override: int | None = None
    """The index of the conversion's override that this layer's config comes from or would come from."""
    call_orders: tuple[CallOrder, ...] = ()
    """The layer's calls that an override by its name does not reach."""
    left_in_float: str | None = None
    """Why a quantizable layer that the user did not exclude is not quantized."""
    quantized_unasked: str | None = None
    """Why a layer that the library keeps in float by default is quantized, though no config names it."""
    filtered_out: FilteredOut | None = None
    obstacle: Obstacle | None = None
    """What keeps the op from being compared in isolation."""
    quantized_in: str | None = None
    """The name of another conversion of the same model, if that one has quantized it."""

    def alone_loss(self, loss: Loss) -> float | None:
        if loss == "kl":
            return self.alone_kl
        return None if self.alone_sqnr_db is None else noise_ratio(self.alone_sqnr_db)

    def impact_share_of(self, role: Role) -> float:
        return min(1.0, sum(each.impact_share for each in self.evidence if each.role == role))

    @property
    def sharers(self) -> list[str]:
        """The other layers whose outputs get their scale from the same observer as this one's."""
        own = (each for each in self.evidence if each.role == "output" or self.fqn in each.shared_with)
        return list(dict.fromkeys(name for each in own for name in each.shared_with if name != self.fqn))

    @property
    def selector(self) -> str:
        """Its name in a rule for an exported graph, which is the same for all of a module's adds."""
        if self.fqn == self.module:
            return self.fqn
        return f"{self.module}.{self.op.rstrip('0123456789')}".lstrip(".")

    @property
    def has_wrong_kernel(self) -> bool:
        """No other qconfig and no repair mends that."""
        return self.simulated_sqnr_db is not None

    @property
    def local_sqnr_db(self) -> float | None:
        return self.local.sqnr_db if self.local else None

    @property
    def propagated_sqnr_db(self) -> float | None:
        return self.propagated.sqnr_db if self.propagated else None

    @property
    def weight_sqnr_db(self) -> float | None:
        return self.weight.sqnr_db if self.weight else None

    @property
    def own_sqnr_db(self) -> float | None:
        """The local figure, or the weight's where no input reached the layer."""
        return self.local_sqnr_db if self.local else self.weight_sqnr_db

    def candidate(self, key: str) -> Candidate | None:
        return next((each for each in (*self.candidates, *self.formats) if each.key == key), None)

"""One method of one program on its way to a backend: its stages, and what was delegated.

Operators are named without their dialect, as in `aten.convolution.default` and
`quantized_decomposed.quantize_per_tensor.default`, dtypes as in `int8`, and TOSA's as in `CONV2D` and `INT8`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal, get_args

from qdqlint.report.location import Location

StageName = Literal["float", "transformed", "quantized", "exported", "edge", "lowered", "serialized"]
"""
- `float`: the graph that was given to `prepare_pt2e`.
- `transformed`: after the quantizer's `transform_for_annotation`, with its annotations.
- `quantized`: what `convert_pt2e` returned.
- `exported`: the program that was given to ExecuTorch.
- `edge`: in the edge dialect, after the script's own passes.
- `lowered`: after `to_backend`, with a call for each partition.
- `serialized`: the `.pte` of `to_executorch`.
"""
STAGES: tuple[StageName, ...] = get_args(StageName)


@dataclass(frozen=True, slots=True)
class Tolerance:
    """A value may be off by `atol + rtol·|expected| + qtol·step`, where a step is its tensor's scale."""

    atol: float = 1e-3
    rtol: float = 1e-3
    qtol: float = 1.0


@dataclass(frozen=True, slots=True)
class OpOrigin:
    """Where an op of a lowered graph comes from."""

    layer: str
    """The `fqn` of a layer of the conversion where there is one, else a name that is made in the same way."""
    location: Location | None = None


@dataclass(frozen=True, slots=True)
class Deviation:
    """The value of a tensor that is furthest out of tolerance, or nearest to it, over all batches."""

    tensor: str
    """`output`, `output[1]` and so on, in the order of the flattened outputs."""
    index: tuple[int, ...] = ()
    expected: float = 0.0
    found: float = 0.0
    allowed: float = 0.0
    step: float | None = None
    """The tensor's scale, where it is quantized."""
    outside: int = 0
    """How many values of the tensor are out of tolerance."""
    values: int = 0
    malformed: str | None = None
    """How the shapes or the numbers of tensors differ, in which case no values were compared."""

    @property
    def error(self) -> float:
        return abs(self.found - self.expected)

    @property
    def is_tolerated(self) -> bool:
        return not self.outside and not self.malformed


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first layer that leaves tolerance although both stages give it the same input."""

    site: OpOrigin
    deviation: Deviation


@dataclass(frozen=True, slots=True)
class StageComparison:
    """A stage's outputs against those of the last stage before it that ran."""

    against: StageName
    sqnr_db: float
    deviation: Deviation | None = None
    """None for `quantized`, which is meant to differ from float and is held to no tolerance."""
    divergence: Divergence | None = None
    accumulated: bool = False
    """The output is out of tolerance, but each layer is within it: rounding differences have added up."""
    unlocated: str | None = None
    """Why no layer is named, where the output is out of tolerance and that is not `accumulated`."""

    @property
    def is_mismatch(self) -> bool:
        return bool(self.deviation and not self.deviation.is_tolerated and not self.accumulated)


@dataclass(frozen=True, slots=True)
class StageFailure:
    """Making the stage raised, or running it raised or crashed."""

    during: Literal["lowering", "running"]
    message: str
    site: OpOrigin | None = None


@dataclass(frozen=True, slots=True)
class AnnotationCount:
    """How many ops have these qspecs. A qspec reads like `int8 per-tensor affine`, `shared` or `none`."""

    op: str
    inputs: tuple[str, ...]
    output: str
    count: int


@dataclass(frozen=True, slots=True)
class Stage:
    """A program at one point of its lowering: what it holds, and how its outputs compare."""

    name: StageName
    location: Location | None = None
    """The call that made it."""
    operators: dict[str, int] = field(default_factory=dict)
    """From `lowered` on, a partition is one `executorch_call_delegate`, and what is inside is not counted."""
    placeholder_dtypes: dict[str, int] = field(default_factory=dict)
    """Of inputs, parameters, buffers and constants."""
    operator_dtypes: dict[str, int] = field(default_factory=dict)
    """Of the ops' results."""
    annotations: tuple[AnnotationCount, ...] = ()
    """Only `transformed` has them."""
    tosa_operators: dict[str, int] = field(default_factory=dict)
    """Only `lowered` has them, for an Arm backend, summed over the partitions."""
    tosa_dtypes: dict[str, int] = field(default_factory=dict)
    """Of the TOSA tensors."""

    ran_on: str | None = None
    """What computed its outputs, such as `PyTorch` or `the TOSA reference model`."""
    comparison: StageComparison | None = None
    """None for the first stage that ran, and for one that did not."""
    float_sqnr_db: float | None = None
    """Its outputs against those of the `float` stage."""
    not_run: str | None = None
    """Why it has no outputs. A missing tool is named."""
    failure: StageFailure | None = None


@dataclass(frozen=True, slots=True)
class OperatorCount:
    """A row of ExecuTorch's delegation table."""

    op: str
    delegated: int
    not_delegated: int


@dataclass(frozen=True, slots=True)
class RejectedOp:
    """An op that stays on the CPU. Quantize and dequantize ops and `getitem` are not listed."""

    op: str
    site: OpOrigin
    reason: str | None = None
    """In the partitioner's words. None where it gave none."""
    extra_partitions: int = 0
    """How many fewer partitions there would be if it, and the CPU ops that it touches, were delegated."""


@dataclass(frozen=True, slots=True)
class Partition:
    """A part of a program that one backend runs as a whole."""

    backend: str
    """ExecuTorch's `backend_id`, such as `XnnpackBackend`."""
    ops: int
    layers: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Delegation:
    """Which ops the backends took. The totals are those of ExecuTorch's `get_delegation_info`."""

    partitions: tuple[Partition, ...] = ()
    operators: tuple[OperatorCount, ...] = ()
    delegated: int = 0
    not_delegated: int = 0
    rejected: tuple[RejectedOp, ...] = ()


@dataclass(frozen=True, slots=True)
class LayerEstimate:
    """A row of Vela's table of NPU operations."""

    name: str
    """Vela's name for it."""
    op: str
    cycles: int
    sram_bytes: int = 0
    macs: int = 0
    site: OpOrigin | None = None


@dataclass(frozen=True, slots=True)
class Estimate:
    """What Vela expects of one partition. Nothing here was measured on a device."""

    accelerator: str
    system_config: str = ""
    memory_mode: str = ""
    cycles: int = 0
    npu_cycles: int = 0
    inference_time_s: float = 0.0
    macs: int = 0
    memory_bytes: dict[str, int] = field(default_factory=dict)
    """By memory area, such as `SRAM`. Unused areas are left out."""
    layers: tuple[LayerEstimate, ...] = ()


@dataclass(frozen=True, slots=True)
class MisreadInput:
    """The script's own call of the runtime, with an input in another memory layout than the exported one."""

    location: Location | None
    position: int
    is_channels_last: bool
    """Of the given tensor. The program takes the other layout."""
    sqnr_db: float
    """The output against that for the same values in the exported layout."""


@dataclass(frozen=True, slots=True)
class Lowering:
    """One method of one program on its way through ExecuTorch."""

    location: Location | None
    """The call that partitions, or else the `to_edge` call."""
    method: str = "forward"
    model: str = ""
    backend: str = ""
    """`XNNPACK`, `TOSA`, `Ethos-U`, `VGF`, or another backend's id. Empty where no partitioner was used."""
    target: str = ""
    """Such as `ethos-u55-128` or `TOSA-1.0+INT`. Empty where the backend has only one."""
    run: int | None = None
    """The index, in the report, of the conversion whose converted model this is."""
    float_of_run: int | None = None
    """The index of the conversion whose float model this is, where its converted model was never lowered."""
    stages: tuple[Stage, ...] = ()
    """In order, and only those that the script went through."""
    delegation: Delegation | None = None
    estimates: tuple[Estimate, ...] = ()
    batches: int = 0
    """How many the stages were compared on."""
    tolerance: Tolerance = field(default_factory=Tolerance)
    artifacts: tuple[str, ...] = ()
    """The files that were written under `Request.dump_dir`."""
    notes: tuple[str, ...] = ()
    misread_input: MisreadInput | None = None

    @property
    def destination(self) -> str:
        return f"{self.backend} ({self.target})" if self.target else self.backend or "the portable kernels"

    @property
    def name(self) -> str:
        where = f" at {PurePath(self.location.path).name}:{self.location.line}" if self.location else ""
        method = f".{self.method}" * (self.method != "forward")
        return f"{self.model or 'model'}{method} on {self.destination}{where}"

    def stage(self, name: StageName) -> Stage | None:
        return next((stage for stage in self.stages if stage.name == name), None)

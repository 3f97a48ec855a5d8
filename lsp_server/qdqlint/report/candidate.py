"""The estimated effect of another qconfig."""

from __future__ import annotations

from dataclasses import dataclass, field

from qdqlint.report.figures import QParams
from qdqlint.report.losses import Losses

Keys = tuple[str, ...]
"""The keys of candidates. Each is applied to the config that the one before it gave."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """Another qconfig for a layer, run as a shadow beside the float layer."""

    key: str
    """The same in every layer and run. A dialect turns it into a config."""
    name: str
    local_sqnr_db: float
    output_sqnr_db: float | None = None
    """An estimate, from gradient probes."""
    weight: QParams | None = None
    activation: QParams | None = None
    changes_activations: bool = False
    weight_bytes: int = 0
    loss: float | None = None
    """The user's loss function, averaged over the batches."""
    spelling: str | None = None
    """The config as an expression, where the key alone does not determine it."""
    output_kl: float | None = None
    """For a language model, the like estimate of its KL divergence."""
    parameters: tuple[str, ...] = ()
    """The layer's weights that the config has to name, since the library knows no such layer."""
    setup: str | None = None
    """A call of one of the model's methods, without which it cannot run with this config."""
    ratios: Losses = field(default_factory=Losses)
    """The layer's loss with this config over its loss now, on the batches that plans are chosen on."""
    local_is_exact: bool = True
    """False where `local_sqnr_db` is estimated from some of the batches, as it is in a large model."""
    is_global: bool = False
    """Whether the library can give it only to all quantized layers at once."""

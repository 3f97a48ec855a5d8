"""Says what the script's repairs were, and what the output comes to without the inputs that they saw."""

from __future__ import annotations

from collections.abc import Collection

from qdqlint.report import Conversion
from qdqlint.report.figures import sqnr_db
from qdqlint.report.repairs import REPAIRS, Repairs
from qdqlint.worker.capture.repairs import AppliedRepairs

_ALL_FITTED = "A repair was fitted to all the compared inputs, so others are likely to give a lower figure."
_SOME_FITTED = "A repair was fitted to {} of the {} compared inputs. The others alone give {}."


def described(applied: AppliedRepairs | None) -> Repairs:
    if not applied:
        return Repairs()
    keys = tuple(key for key in REPAIRS if key in applied.keys)
    idle = tuple(key for key in keys if key in applied.idle)
    return Repairs(applied=keys, idle=idle, applied_at=applied.location, applied_s=applied.time_s)


def fitted_notes(conversion: Conversion, seeds: Collection[int]) -> tuple[str, ...]:
    """`seeds` are those of the headline's batches."""
    samples = [each for each in conversion.samples if each.place[0] in seeds]
    others = [each for each in samples if not each.is_fitted]
    if len(others) == len(samples):
        return ()
    if not others:
        return (_ALL_FITTED,)
    figure = f"{sqnr_db(sum(x.signal for x in others), sum(x.noise for x in others)):.1f} dB"
    if conversion.output.loss == "kl" and (predictions := sum(x.predictions for x in others)):
        figure = f"KL {sum(x.divergence for x in others) / predictions:.3g} and {figure}"
    rows = sum(each.rows for each in samples)
    return (_SOME_FITTED.format(rows - sum(each.rows for each in others), rows, figure),)

"""Calibration used random noise or a single sample, so the figures say little about real data.

    calibration used random noise, so these figures say little about real data

Real data has outliers and uneven channels, which noise lacks. Calibrate on real inputs. Where nothing is
calibrated, name some in the `inputs` setting. Noise is recognized only where neighbouring values are
independent, and normally or uniformly distributed.
"""

from __future__ import annotations

from collections.abc import Iterator

from qdqlint.report import Report
from qdqlint.rules.finding import Finding
from qdqlint.settings import Settings

CODE = "weak-calibration"


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        calibration = conversion.calibration
        if not calibration or calibration.fault:
            continue
        is_single = calibration.samples == 1 and calibration.observers > 0
        if calibration.noise or is_single:
            data = " of ".join(["a single sample"] * is_single + ["random noise"] * calibration.noise)
            what = "calibration used" if calibration.observers else "the inputs are"
            message = f"{what} {data}, so these figures say little about real data"
            yield Finding(CODE, "information", conversion.location, message, conversion_index=index)

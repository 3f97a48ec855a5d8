"""Compares `qdqlint fix` with hand edits, ModelOpt and an exhaustive search. See docs/benchmarks.md."""

from __future__ import annotations

import argparse
import os

from benchmarks.fixing import expert, gptq, modelopt, repairs
from benchmarks.fixing.hand_edits import CASES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fixing", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    by_hand = parts.add_parser("expert", help=expert.__doc__)
    by_hand.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    rival = parts.add_parser("modelopt", help=modelopt.__doc__)
    rival.add_argument("--method", choices=modelopt.METHODS, action="append", help="both by default")
    for each in (by_hand, rival):
        each.add_argument(
            "--rivals-only", action="store_true", help="measure the other side, without qdqlint"
        )
    free = parts.add_parser("repairs", help=repairs.__doc__)
    free.add_argument("cases", nargs="*", help=f"any of {', '.join(repairs.NAMES)}; all by default")
    parts.add_parser("gptq", help=gptq.__doc__)
    search = parts.add_parser("exhaustive", help="`fix` against every assignment on a small model.")
    search.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    if options.part == "expert":
        if unknown := [name for name in options.cases if name not in CASES]:
            parser.error(f"unknown case {unknown[0]}")
        (expert.show_rivals if options.rivals_only else expert.compare)(options.cases or list(CASES))
    elif options.part == "modelopt":
        (modelopt.show_rivals if options.rivals_only else modelopt.compare)(
            options.method or modelopt.METHODS
        )
    elif options.part == "repairs":
        if unknown := [name for name in options.cases if name not in repairs.NAMES]:
            parser.error(f"unknown case {unknown[0]}")
        repairs.compare(options.cases or repairs.NAMES)
    elif options.part == "gptq":
        gptq.compare()
    else:
        from benchmarks.fixing import exhaustive  # It imports torch, which must see the number of threads.

        exhaustive.compare(options.seeds)


if __name__ == "__main__":
    main()

"""A step that should keep the model's function changed it, so the damage does not come from rounding.

    fuse_modules changed what the model computes, first in relu: 2.4 dB against the model before it

qdqlint follows your float model through export, fusing, `prepare`, switches of mode, `convert` and
`load_state_dict`, up to the model that your script last calls. The first step that changes the output is
reported. Mend it before you look at single layers: no qconfig brings the lost function back.

| `cause_kind` | evidence |
|---|---|
| `training-mode` | The model runs or was traced in training mode, and computes something else in eval mode. |
| `statistics` | Calibration or a later call in training mode has moved the running statistics of a norm. |
| `replaced` | Another module took the layer's place, as when a ReLU that is called twice is fused. |
| `setting` | A setting of the layer has another value, such as a batch norm's `eps`. |
| `values` | A weight, a buffer or a scale has other values. |
| `missing-keys` | The checkpoint has no value for a part of the model. |
| `state` | A buffer or an attribute that each call updates has become a constant. |
| `unknown` | The layer gets the same input as before, and none of these holds. |

Training, pruning, casts, and what your own statements do before the conversion are not reported. Before the
conversion, a change is reported if it is over the model's own numerical noise and leaves under 40 dB, or up
to 60 dB where rounding costs little. After it, a library's step must cost the output 1 dB, and your own
statements 3 dB, and it must exceed how far the model varies between calls with one seed. A load is checked
only if this run saved the checkpoint.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from qdqlint.report import Location, Report
from qdqlint.report.history import Change, Step
from qdqlint.rules.finding import Cause, Finding
from qdqlint.rules.fix_types import InsertCall, Parameter
from qdqlint.rules.wording import decibels, listed
from qdqlint.settings import Settings

CODE = "model-changed"

_MOVE_TO_EVAL = "move_exported_model_to_eval"
_EVAL_FIRST = ("export", "export_for_training", "prepare", "prepare_fx", "quantize_")
_RESTORE_EPS = """\
for norm_node in $argument.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default):
    norm_node.update_arg(7, {eps})  # {call} has reset eps.
$argument.recompile()"""


def check(report: Report, settings: Settings) -> Iterator[Finding]:
    for index, conversion in enumerate(report.conversions):
        if change := conversion.history.change:
            step = conversion.history.steps[change.step]
            place = _statement_behind(step, change, report) or step.location or conversion.location
            cause, fix = Cause(change.reason, _reason(step, change)), _fix(index, step, change)
            message, brief = _message(step, change), "no longer computes the same"
            yield Finding(CODE, "error", place, message, cause, index, change.layer, fix=fix, brief=brief)


def _message(step: Step, change: Change) -> str:
    what, against = f"{step.call} changed what the model computes", "the model before it"
    if change.reason == "training-mode":
        what, against = f"{step.call} leaves the model in training mode, which changes it", "eval mode"
    elif change.reason == "statistics" and step.kind != "script":
        what = f"calibration after {what}"
    elif change.reason == "state":
        what = f"{what} over several calls in a row"
    elif step.kind == "load":
        what, against = "the loaded model differs from the saved one", "that"
    elif step.kind == "script":
        what, against = "the script changed what the converted model computes", "the model before"
    where = f", first in {change.layer}" if change.layer else ""
    return f"{what}{where}: {decibels(change.sqnr_db)} against {against}"


def _reason(step: Step, change: Change) -> str:
    layer = change.layer or "a part of the model"
    match change.reason:
        case "training-mode" if step.call == "convert_pt2e":
            return f"{layer} still runs as in training; call {_MOVE_TO_EVAL} on the converted model"
        case "training-mode" if step.kind == "export" or step.call in ("prepare_fx", "prepare_qat_fx"):
            return (
                f"the graph keeps the mode that {layer} was traced in, and a later `eval()` does not reach it"
            )
        case "training-mode":
            return f"{layer} runs as in training, with dropout or batch statistics; switch to eval mode first"
        case "statistics" if step.kind == "script":
            return (
                f"the model is called in training mode, which overwrites the running statistics of {layer}; "
                "call `eval()` first"
            )
        case "statistics":
            return (
                f"the model is in training mode, so calibration overwrites the running statistics of {layer}"
            )
        case "replaced" if change.calls > 1 and change.now == "Identity":
            return f"{layer} is called {change.calls} times, and all of those lost their {change.was}"
        case "replaced":
            return f"{layer} was a {change.was}, and is now a {change.now}"
        case "setting":
            return f"`{change.names[0]}` of {layer} was {change.was}, and is now {change.now}"
        case "values":
            return f"{listed(change.names)} {'has' if len(change.names) == 1 else 'have'} other values"
        case "state":
            # `convert_fx` drops a write whose result nothing reads, even a `copy_`.
            other_way = (
                "" if step.call.endswith("_fx") else ", or keep it in a buffer that you write with `copy_`"
            )
            return (
                f"each call updates {listed(change.names)}, but the output no longer follows that; "
                f"pass the state in and return it{other_way}"
            )
        case "missing-keys":
            return f"the checkpoint has no value for {listed(change.names)}, and `strict=False` hides that"
    if step.kind == "load":
        return (
            f"{layer} depends on something that a state dict does not hold; build it as the saved model was"
        )
    return f"{layer} gets the same input as before, and computes something else from it"


def _statement_behind(step: Step, change: Change, report: Report) -> Location | None:
    """The one line between two uses of the model that names most of what the script has changed."""
    start, end = step.since, step.location
    if not (start and end and start.path == end.path):
        return None
    words = {word for name in (change.layer or "", *change.names) for word in name.split(".") if word}
    lines = report.sources.get(end.path, "").split("\n")
    scores = {
        line: len(words.intersection(re.findall(r"\w+", lines[line - 1].partition("#")[0])))
        for line in range((start.call_end or (start.line,))[0] + 1, min(end.line, len(lines)))
    }
    best = [line for line, score in scores.items() if score and score == max(scores.values())]
    return Location(end.path, best[0]) if len(best) == 1 else None


def _fix(index: int, step: Step, change: Change) -> InsertCall | None:
    if not (place := step.location):
        return None
    model = Parameter(step.call, 0, "mod" if step.kind == "export" else "model")
    if change.reason in ("training-mode", "statistics") and step.call in _EVAL_FIRST:
        return InsertCall(index, f"Call eval() before {step.call}", place, "$argument.eval()", model)
    if change.reason == "training-mode" and step.call == "convert_pt2e":
        title, needs = (
            f"Call {_MOVE_TO_EVAL} after {step.call}",
            (f"torchao.quantization.pt2e:{_MOVE_TO_EVAL}",),
        )
        return InsertCall(index, title, place, f"{_MOVE_TO_EVAL}($result)", model, needs, after=True)
    if change.reason == "training-mode" and step.kind == "convert":
        return InsertCall(index, f"Call eval() after {step.call}", place, "$result.eval()", after=True)
    if change.norm_eps and step.kind == "switch":
        values = set(change.norm_eps.values())
        eps = repr(values.pop()) if len(values) == 1 else f"{change.norm_eps}[norm_node.args[3].target]"
        code = _RESTORE_EPS.format(eps=eps.replace("'", '"'), call=step.call)
        return InsertCall(index, "Give the batch norms their eps back", place, code, model, ("torch",), True)
    if (
        change.layer
        and step.call.startswith("fuse_modules")
        and (change.was, change.now) == ("ReLU", "Identity")
    ):
        name = change.layer.removeprefix(f"{change.part}.") if change.part else change.layer
        code = f'$result.set_submodule("{name}", torch.nn.ReLU())  # It is also called where it is not fused.'
        return InsertCall(index, f"Put {name} back after fusing", place, code, model, ("torch",), after=True)
    return None

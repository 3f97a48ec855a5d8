"""The planner and the search together, on models whose losses add up exactly."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from qdqlint.fixes.outcomes import Outcome, Outcomes
from qdqlint.fixes.plans import fix_of, laid_over, planner_for
from qdqlint.fixes.search import Search
from qdqlint.fixes.verdict import comparison, details, doubts, float_layers
from qdqlint.planner.forecast import may_be_chance
from qdqlint.planner.goal import Goal
from qdqlint.planner.moves import Freedom, Library
from qdqlint.planner.plan import Plan
from qdqlint.planner.repairs import RepairChooser
from qdqlint.planner.size_limit import SizeLimit
from qdqlint.planner.table import TableBuilder
from qdqlint.report import ConfigSource, Output, QParams, Report, WipedSlices
from qdqlint.report.layer import Evidence
from qdqlint.report.losses import Losses
from qdqlint.report.repairs import Repairs
from qdqlint.report.sample import Sample
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.fixing.results import FixResult, ModelResult
from tests.planner.models import BITS, TrueTrials, keys_of, layer, qparams, report

MILLION = 1 << 20


def searched(layers, goal, **truth):
    trials = TrueTrials(layers, **truth)
    search = Search(report(layers), 0, goal, trials)
    search.run()
    return search, trials


def transformer(blocks=30):
    draw, layers = random.Random(0), []
    kinds = {"q": (1, 0.3), "k": (1, 1), "v": (1, 5), "o": (1, 1), "up": (4, 1), "down": (4, 12)}
    for block, (kind, (size, harm)) in itertools.product(range(blocks), kinds.items()):
        group = f"layers.{block}.q" if kind in "qkv" else None
        loss = 1e-4 * harm * draw.lognormvariate(0, 0.7)
        layers.append(layer(f"layers.{block}.{kind}", size * MILLION, loss, group))
    return layers


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_for_a_size_is_within_5_percent_of_the_best_there_is(seed):
    draw = random.Random(seed)
    sizes = [(draw.randint(1, 5) * MILLION, 0.01 * draw.lognormvariate(0, 1.5)) for _ in range(5)]
    bits = draw.uniform(4.3, 7)
    best = min(
        sum(loss * 4.0 ** (4 - each) for (_, loss), each in zip(sizes, widths, strict=True))
        for widths in itertools.product(BITS, repeat=len(sizes))
        if sum(size * (each - bits) for (size, _), each in zip(sizes, widths, strict=True)) <= 0
    )
    layers = [layer(f"fc{index}", *each) for index, each in enumerate(sizes)]

    result = searched(layers, Goal(max_size=SizeLimit(bits, "bits")))[0].best().conversion

    assert result.weight_bytes * 8 <= bits * sum(size for size, _ in sizes)
    assert 10 ** (-result.output.sqnr_db / 10) <= 1.05 * best


def test_a_target_gets_a_new_default_though_naming_most_layers_would_save_a_little():
    layers = [layer(f"blocks.{index}.up", MILLION, 1e-3) for index in range(20)]
    layers += [layer("head", MILLION // 16, 0.1), layer("gate", MILLION // 4, 1e-9)]
    fix = searched(layers, Goal(sqnr_db=22.35))[0].best().fix

    assert (fix.everywhere, fix.layers) == (("int5",), {"head": ("int8",)})


def test_a_layer_with_8_bits_does_not_keep_the_others_from_a_new_default():
    embedding = replace(layer("embedding", MILLION, 1e-9), weight_qparams=qparams(8), weight_bytes=MILLION)
    layers = [embedding, *(layer(f"blocks.{index}.up", MILLION, 1e-3) for index in range(20))]

    plans = planner_for(report(layers), 0, "squared-error").global_plans

    assert Plan(("int6",), {"embedding": ("int8",)}) in plans


def test_a_format_is_no_exception_to_a_default_that_is_a_whole_config():
    plain = layer("fc", MILLION, 1e-3)
    dynamic = replace(plain.formats[-1], key="dynamic", changes_activations=True)
    (conversion,) = report([replace(plain, candidates=(dynamic,))]).conversions
    builder = TableBuilder(conversion, "squared-error", Library(lambda key: key == "dynamic"), Freedom())

    (row,) = builder.table("dynamic", (), mixes_activations=True).rows

    assert [move.keys for move in row.moves] == [("dynamic",)]


def test_a_search_whose_edits_all_fail_does_not_say_that_nothing_is_better():
    def why_no_edit(layers):
        trials = TrueTrials(layers)
        trials.run = lambda fix, depth: None
        (search := Search(report(layers), 0, Goal(), trials)).run()
        return FixResult(
            True, [], [], [ModelResult(search, search.best(), search.best(), [search])], []
        ).why_no_edit

    assert why_no_edit([layer("fc", 4096, 1e-3)]) == "No plan could be both written and confirmed"
    assert why_no_edit([layer("fc", MILLION, 1e-3)]) == "No better model of this size was found"


def test_where_no_exception_can_be_written_a_new_default_reaches_the_target():
    layers = transformer(blocks=3)
    trials = TrueTrials(layers)
    trials.can_write = lambda fix: not fix.layers
    target_db = report(layers).conversions[0].output.sqnr_db + 9

    (search := Search(report(layers), 0, Goal(sqnr_db=target_db), trials)).run()

    assert search.is_met
    assert (search.best().fix.everywhere, search.best().fix.layers) == (("int6",), {})


def test_one_exception_that_cannot_be_written_rules_out_no_other():
    layers = [layer(name, MILLION // 16, 0.1) for name in ("head", "gate")]
    layers += [layer(f"blocks.{index}.up", MILLION, 1e-5) for index in range(20)]
    trials = TrueTrials(layers)
    trials.can_write = lambda fix: "gate" not in fix.layers

    (search := Search(report(layers), 0, Goal(), trials)).run()

    assert keys_of(search.best().fix, "head")[-1] == "int8"
    assert "gate" not in search.best().fix.layers


def test_a_reader_that_goes_to_float_for_two_reasons_is_paid_for_once():
    names = ["a", "b", "c", "d"]
    layers = [replace(layer(name, MILLION, 0.1), formats=(), readers=("c",)) for name in names[:2]]
    layers += [replace(layer("c", MILLION, 0.1), formats=()), replace(layer("d", MILLION, 1e-9), formats=())]

    (plan,) = planner_for(report(layers), 0, "squared-error").within_loss(lambda family: 0.01)

    assert plan.exceptions == dict.fromkeys(names[:3], ("float",))
    assert (plan.bytes, plan.float_share) == (3 * 4 * MILLION + MILLION // 2, 0.75)


def test_a_deep_model_gets_few_rules_and_one_format_for_fused_layers():
    layers = transformer()
    search, trials = searched(layers, Goal(max_size=SizeLimit(5, "bits")))

    fix = search.best().fix
    assert len(trials.fixes) == 1
    assert len({(name.split(".")[-1], keys) for name, keys in fix.layers.items()}) <= 14
    assert all(len({keys_of(fix, f"layers.{block}.{kind}") for kind in "qkv"}) == 1 for block in range(30))
    assert search.best().conversion.output.sqnr_db > search.start.output.sqnr_db + 6.02 + 1


@pytest.mark.parametrize(("flow", "formats"), [("pt2e", 1), ("fx", 2)])
def test_ops_that_a_rule_cannot_tell_apart_get_one_format(flow, formats):
    ops = [layer("attn.q", MILLION // 16, 0.1), layer("attn.out", MILLION // 16, 1e-9)]
    layers = [replace(each, module="attn", functional=True) for each in ops]
    layers += [layer(f"blocks.{index}.up", MILLION, 1e-5) for index in range(20)]
    whole = report(layers)
    whole = replace(whole, runs=(replace(whole.conversions[0], flow=flow),))

    plans = planner_for(whole, 0, "squared-error").within_size(1.01 * whole.conversions[0].weight_bytes)

    fix = fix_of(min(plans, key=lambda each: 10 * math.log10(each.loss) + each.penalty_db), 0)
    assert keys_of(fix, "attn.q")[-1] == "int8"
    assert len({keys_of(fix, each.fqn) for each in ops}) == formats


@pytest.mark.parametrize(("default", "kept"), [("dynamic", {"fc"}), ("int8", {"fc", "add"})])
def test_a_default_that_leaves_an_op_in_float_replaces_the_rule_that_did(default, kept):
    linear = layer("fc", MILLION, 1e-3)
    dynamic = replace(linear.formats[-1], key="dynamic", changes_activations=True)
    add = replace(linear, fqn="add", op="add", weight_qparams=None, formats=())
    (conversion,) = report([replace(linear, candidates=(dynamic,)), add]).conversions

    fix = laid_over(SetConfig(0, dict.fromkeys(("fc", "add"), ("float",))), Plan((default,)), conversion)

    assert (fix.everywhere, fix.layers.keys()) == ((default,), kept)


def test_an_exception_that_the_new_default_repeats_is_dropped():
    (conversion,) = report([layer("a", MILLION, 0.01), layer("b", MILLION, 0.01)]).conversions
    base = SetConfig(0, {"a": ("int8",), "b": ("int6",)})
    assert laid_over(base, Plan(("int8",)), conversion) == SetConfig(0, {"b": ("int6",)}, ("int8",))


def test_a_layer_that_the_user_left_in_float_stays_so():
    head = layer("head", MILLION, 1e-9)
    head = replace(head, quantized=False, weight_qparams=None, formats=(), candidates=(), override=None)
    search, _ = searched([*transformer(2), head], Goal(sqnr_db=40))

    assert search.is_met
    assert "head" not in search.best().fix.layers


def test_a_target_is_reached_although_the_estimates_are_too_hopeful():
    layers = transformer(4)
    exact, _ = searched(layers, Goal(sqnr_db=30))
    search, trials = searched(layers, Goal(sqnr_db=30), worse=2.0)

    assert 30 <= search.best().conversion.output.sqnr_db < 31.5
    assert search.best().conversion.weight_bytes > exact.best().conversion.weight_bytes
    assert len(trials.fixes) == 2


def test_undoing_the_quantization_is_no_success_unless_it_is_allowed():
    layers = transformer(2)
    refused, _ = searched(layers, Goal(sqnr_db=120))
    allowed, _ = searched(layers, Goal(sqnr_db=120, allows_float=True))

    assert not refused.is_met
    assert refused.best().float_share < 0.2
    assert refused.best().conversion.output.sqnr_db > refused.start.output.sqnr_db + 24
    assert allowed.is_met
    assert allowed.best().float_share == 1


def test_weights_in_float16_do_not_hide_that_a_plan_undoes_the_rest():
    half = replace(layer("half", MILLION, 1e-9), weight_qparams=QParams("float16"), formats=(), candidates=())
    search, _ = searched([half, layer("last", MILLION, 1e-2)], Goal(sqnr_db=80))

    assert not search.is_met
    assert search.best().conversion.layers[1].quantized


def test_a_layer_that_falls_to_float_unasked_voids_its_trial():
    layers = [layer("a", MILLION, 0.1), layer("b", MILLION, 0.1)]
    search, trials = searched(layers, Goal(sqnr_db=12), dropped={("b", "int5")})

    assert trials.voided[0] == "the edit moves b to float unasked"
    assert search.is_met
    assert all(each.quantized for each in search.best().conversion.layers)


def test_a_target_and_a_size_must_both_hold():
    search, _ = searched(transformer(2), Goal(sqnr_db=45, max_size=SizeLimit(5, "bits")))

    assert not search.is_met
    assert search.best().conversion.weight_bytes <= search.start.weight_bytes * 5 / 4


def test_a_target_must_hold_on_the_held_back_inputs_too():
    (run,) = report([layer("a", 8, 0.001)]).conversions
    overfitted = replace(run, samples=(Sample(1, 1.0, 1e-4), Sample(1, 1.0, 0.01, is_held_back=True)))

    assert Goal(sqnr_db=25).is_met(run, [run])
    assert not Goal(sqnr_db=25).is_met(overfitted, [overfitted])


@pytest.mark.parametrize(("count", "is_met"), [(32, True), (3200, False)])
def test_few_predictions_are_judged_by_the_smooth_measure(count, is_met):
    def run(noise, agreement):
        (conversion,) = report([layer("a", 8, noise)]).conversions
        samples = (Sample(count, 1.0, noise, count, agreement * count, is_held_back=True),)
        return replace(
            conversion, samples=samples, output=replace(conversion.output, top1_agreement=agreement)
        )

    runs = [run(0.01, 29 / 32), run(0.0005, 30 / 32)]

    assert Goal(metric=0.95).is_met(runs[1], runs) == is_met


def noisy(noises, held_back):
    """A report with a sample for each noise, of which the last are held back."""
    whole, first = report([layer("a", 8, sum(noises) / len(noises) / 100)]), len(noises) - held_back
    samples = (Sample(1, 100.0, x, is_held_back=i >= first, place=(0, i)) for i, x in enumerate(noises))
    return replace(whole, runs=(replace(whole.conversions[0], samples=tuple(samples)),))


@pytest.mark.parametrize(
    ("noises", "held_back", "is_chance"),
    [
        ((0.5, 1.3, 0.6, 1.2), 4, True),
        ((0.9, 0.89, 0.91, 0.9), 4, False),
        ((0.1, 0.1, 0.1, 2.5), 4, False),
        ((0.1, 0.1, 0.1, 2.5) * 4, 8, True),
        ((0.1, 0.1, 0.1, 2.5) * 32, 8, False),
        ((0.01,) * 15 + (6.0,), 8, False),
    ],
    ids=["small", "small and even", "modest on few", "modest", "modest on very many", "large"],
)
def test_a_gain_that_is_not_large_counts_only_if_the_inputs_bear_it_out(noises, held_back, is_chance):
    (result,), (start,) = (noisy(each, held_back).conversions for each in (noises, [1.0] * len(noises)))
    assert may_be_chance(result, start, "squared-error") == is_chance


def test_the_inputs_that_a_repair_was_fitted_to_do_not_bear_it_out():
    (start,) = noisy([1.0] * 32, 16).conversions
    (result,) = noisy([0.05] * 16 + [0.1, 0.1, 0.1, 2.5] * 4, 16).conversions
    samples = tuple(replace(each, is_fitted=not each.is_held_back) for each in result.samples)
    repaired = replace(result, samples=samples, repairs=Repairs(applied=("rounding",)))

    assert may_be_chance(repaired, start, "squared-error")


@pytest.mark.parametrize(("noises", "is_taken"), [((0.5, 1.3, 0.6, 1.2), False), ((0.9,) * 4, True)])
def test_a_gain_that_may_be_chance_is_named_and_not_taken(noises, is_taken):
    outcomes = Outcomes(Outcome(SetConfig(0), noisy([1.0] * 4, 4)), Goal())
    outcomes.append(Outcome(SetConfig(0, {"a": ("float",)}), noisy(noises, 4)))

    assert outcomes.best() is outcomes[is_taken]
    assert ["may be chance" in line for line in doubts(outcomes)] == ([] if is_taken else [True])


@pytest.mark.parametrize(
    ("default", "noises", "is_taken"),
    [
        (("per-channel",), (0.5, 1.3, 0.6, 1.2), True),
        (("per-channel",), (0.7, 1.3, 0.9, 1.2), False),
        (("histogram", "per-channel"), (0.5, 1.3, 0.6, 1.2), False),
    ],
)
def test_per_channel_weights_alone_need_only_a_measured_gain(default, noises, is_taken):
    outcomes = Outcomes(Outcome(SetConfig(0), noisy([1.0] * 4, 4)), Goal())
    outcomes.append(Outcome(SetConfig(0, everywhere=default), noisy(noises, 4)))

    assert outcomes.best() is outcomes[is_taken]


@pytest.mark.parametrize(
    ("noises", "is_taken"),
    [((0.5, 1.3, 0.6, 1.2), True), ((0.2, 1.2, 1.0, 1.2), False), ((1.0, 1.2, 0.2, 1.2), False)],
)
def test_per_channel_weights_are_in_doubt_where_one_half_of_the_inputs_got_worse(noises, is_taken):
    outcomes = Outcomes(Outcome(SetConfig(0), noisy([1.0] * 4, 2)), Goal())
    outcomes.append(Outcome(SetConfig(0, everywhere=("per-channel",)), noisy(noises, 2)))

    assert outcomes.best() is outcomes[is_taken]


@pytest.mark.parametrize(("penalty_db", "is_taken"), [(1.0, True), (2.5, False)])
def test_a_gain_that_is_not_worth_its_slowdown_is_named_and_not_taken(penalty_db, is_taken):
    outcomes = Outcomes(Outcome(SetConfig(0), noisy([1.0] * 4, 4)), Goal())
    outcomes.append(Outcome(SetConfig(0, {"a": ("float",)}), noisy([0.6] * 4, 4), penalty_db))

    assert outcomes.best() is outcomes[is_taken]
    assert ["cost in speed" in line for line in doubts(outcomes)] == ([] if is_taken else [True])


def test_the_result_says_that_a_perfect_model_was_never_quantized():
    in_float = report([replace(layer("fc", MILLION, 1e-14), quantized=False, weight_qparams=None)])
    (start,) = in_float.conversions
    assert "quantizes no layer" in next(details(Outcome(SetConfig(0), in_float), Goal(), [start], start))


def test_both_layers_of_a_tied_float_weight_are_listed():
    table = replace(layer("table", MILLION, 1e-14), quantized=False, weight_qparams=None, tied_to=("head",))
    head = replace(table, fqn="head", weight_bytes=0, tied_to=("table",))
    (conversion,) = report([table, layer("fc", MILLION, 1e-3), head]).conversions
    assert float_layers(conversion) == ["table", "head"]


def test_a_calibrating_algorithm_gets_no_dynamic_exception():
    """ModelOpt's SmoothQuant fails on one."""

    def with_both(plain):
        alike = {"changes_activations": True, "weight": plain.weight_qparams}
        dynamic = replace(plain.formats[-1], key="dynamic", **alike)
        smooth = replace(plain.formats[1], key="smoothquant", is_global=True, **alike)
        return replace(plain, formats=(), candidates=(dynamic, smooth))

    layers = [with_both(layer(f"fc{i}", MILLION, 1e-1 if i == 0 else 1e-3)) for i in range(4)]
    plans = planner_for(report(layers), 0, "squared-error").within_size(math.inf)

    assert {key for x in plans if x.default == ("smoothquant",) for key in x.exceptions.values()} == set()
    assert Plan(("smoothquant",)) in plans


def with_an_outlier(layers, spoiled):
    """A search in whose first `spoiled` trials one input goes wrong."""
    trials = TrueTrials(layers)
    true_run = trials.run

    def run(fix, depth):
        result = true_run(fix, depth)
        if len(trials.fixes) > spoiled:
            return result
        (noise,) = {each.noise for each in result.conversions[0].samples}
        (conversion,) = report(result.conversions[0].layers, noise * (7 + 400) / 8).conversions
        noises = [400 * noise] + [noise] * 7
        samples = tuple(replace(x, noise=y) for x, y in zip(conversion.samples, noises, strict=True))
        return replace(result, runs=(replace(conversion, samples=samples),))

    trials.run = run
    (search := Search(report(layers), 0, Goal(max_size=SizeLimit(5, "bits")), trials)).run()
    return search


def test_one_input_that_spoils_a_trial_does_not_end_the_search():
    search = with_an_outlier(transformer(4), spoiled=1)
    assert search.best().conversion.output.sqnr_db > search.start.output.sqnr_db + 6


def test_a_plan_that_one_input_spoils_is_named_and_not_taken():
    search = with_an_outlier(transformer(4), spoiled=99)
    assert search.best() is search.outcomes[0]
    assert ["it helps 7 of 8" in line for line in doubts(search.outcomes)] == [True]


def test_a_model_without_an_edit_is_not_compared_with_itself():
    (start,) = report([layer("fc", MILLION, 1e-3)]).conversions
    assert comparison(start, start) == "output 30.0 dB with no edit"


@pytest.mark.parametrize(("gain", "is_kept"), [(4.0, True), (0.5, False)])
def test_a_repair_is_kept_only_if_it_helps_on_inputs_that_it_was_not_fitted_to(gain, is_kept):
    layers = [layer("a", MILLION, 0.1), layer("b", MILLION, 0.1)]
    trials = TrueTrials(layers, repair_gain=gain)
    search = Search(report(layers, repairs=Repairs(("rounding",))), 0, Goal(), trials)
    search.run()

    assert any(fix.repairs for fix in trials.fixes)
    assert bool(search.best().fix.repairs) == is_kept


@pytest.mark.parametrize(("gain", "sets"), [(1.0, 1), (0.5, 2)], ids=["no change", "harm"])
def test_a_part_of_the_repairs_is_tried_only_if_all_together_made_a_difference(gain, sets):
    layers = [layer("a", MILLION, 0.1), layer("b", MILLION, 0.1)]
    trials = TrueTrials(layers, repair_gain=gain)
    Search(report(layers, repairs=Repairs(("rounding", "biases"))), 0, Goal(), trials).run()

    assert len({fix.repairs for fix in trials.fixes if fix.repairs}) == sets


def test_the_nearest_result_has_no_repairs_that_gain_next_to_nothing():
    outcomes = Outcomes(Outcome(SetConfig(0), noisy([1.0] * 4, 4)), Goal(sqnr_db=30))
    outcomes.append(Outcome(SetConfig(0, everywhere=("int8",)), noisy([0.1] * 4, 4)))
    outcomes.append(Outcome(SetConfig(0, everywhere=("int8",), repairs=("rounding",)), noisy([0.099] * 4, 4)))

    assert outcomes.best() is outcomes[1]


def test_repairs_let_a_smaller_plan_reach_a_target_unless_they_are_left_out():
    def best(allows_repairs):
        layers, goal = transformer(4), Goal(sqnr_db=30, allows_repairs=allows_repairs)
        search = Search(
            report(layers, repairs=Repairs(("rounding",))), 0, goal, TrueTrials(layers, repair_gain=4)
        )
        search.run()
        assert search.is_met
        return search.best()

    repaired, plain = best(True), best(False)

    assert (repaired.fix.repairs, plain.fix.repairs) == (("rounding",), ())
    assert repaired.conversion.weight_bytes < 0.92 * plain.conversion.weight_bytes


@pytest.mark.parametrize("seed", range(6))
def test_repairs_get_their_trial_though_each_result_moves_the_plan(seed):
    layers, draw = transformer(8), random.Random(seed)

    class Wavering(TrueTrials):
        def run(self, fix, depth):
            self._worse = draw.uniform(0.9, 1.1)
            return super().run(fix, depth)

    trials = Wavering(layers, repair_gain=2)
    search = Search(report(layers, repairs=Repairs(("rounding",))), 0, Goal(sqnr_db=30), trials)
    search.run()

    assert search.is_met
    assert any(fix.repairs for fix in trials.fixes[:2])


@pytest.mark.parametrize(("target_db", "is_met"), [(32, True), (80, False)])
def test_a_broken_model_gets_its_repairs_unless_the_target_is_absurd(target_db, is_met):
    layers = [replace(layer(name, MILLION, 0.2), formats=(), candidates=()) for name in "ab"]
    trials = TrueTrials(layers, repair_gain=1000)
    search = Search(report(layers, repairs=Repairs(("rounding",))), 0, Goal(sqnr_db=target_db), trials)
    search.run()

    assert (search.is_met, bool(trials.fixes)) == (is_met, is_met)


def test_a_target_gets_the_room_that_a_search_without_a_goal_has():
    """The estimate for `b` is far too gloomy, and only a model of five times the size shows that."""
    layers = [replace(layer(name, count, 0.1), formats=()) for name, count in [("a", 600), ("b", 400)]]
    layers[1] = replace(layers[1], planning_losses=Losses(0.01), candidates=())
    trials = TrueTrials([layers[0], replace(layers[1], planning_losses=Losses(1e-4))])
    search = Search(report(layers), 0, Goal(sqnr_db=35), trials)
    search.run()

    assert search.is_met


def with_output(sqnr_db, is_wiped=False):
    (start,) = (whole := noisy([10 ** (-sqnr_db / 10)] * 4, 4)).conversions
    total = replace(start.output.total, sqnr_db=sqnr_db)
    parts = {"logits": total, "boxes": replace(total, sqnr_db=sqnr_db - 10)}
    wiped = (WipedSlices("boxes", 1, (3,), 0.0),) * is_wiped
    return replace(whole, runs=(replace(start, output=Output(total, parts, wiped)),))


@pytest.mark.parametrize(
    ("start", "results", "best"),
    [
        ((3,), [(11,), (17, True)], 17),
        ((3,), [(17,), (19, True)], 17),
        ((9,), [(17, True), (21, True)], 21),
        ((25, True), [(14,)], 25),
        ((25, True), [(22,)], 22),
        ((18,), [(30, True)], 18),
    ],
)
def test_a_poor_total_hides_what_is_wiped_out(start, results, best):
    outcomes = Outcomes(Outcome(SetConfig(0), with_output(*start)), Goal())
    outcomes += [Outcome(SetConfig(0, everywhere=("other",)), with_output(*each)) for each in results]
    assert outcomes.best().conversion.output.sqnr_db == best


def test_the_result_names_an_output_that_the_total_hides():
    (start,), result = with_output(20).conversions, Outcome(SetConfig(0), with_output(30))
    lines = details(result, Goal(), [start, result.conversion], start)
    assert "The worst output is boxes: 10.0 → 20.0 dB." in lines


def test_a_default_that_just_misses_by_its_estimate_is_tried_ahead_of_a_costlier_plan():
    """Five bits are estimated at 20 dB, and give 21."""
    layers = [layer(name, MILLION, 0.01) for name in "abcd"]
    search, trials = searched(layers, Goal(sqnr_db=20.7), worse=0.8)

    assert trials.fixes == [SetConfig(0, everywhere=("int5",))]
    assert search.is_met


def static(name, *keys):
    """With per-tensor weights, and with these candidates."""
    plain, weight = layer(name, MILLION, 0.1), replace(qparams(8), granularity="per-tensor")
    per_channel = replace(plain.formats[-1], key="per-channel", ratios=Losses(0.5))
    observer = {"weight": weight, "activation": QParams("uint8"), "changes_activations": True}
    others = (replace(per_channel, key=key, **observer) for key in keys)
    now = {"weight_qparams": weight, "weight_bytes": MILLION}
    return replace(plain, **now, formats=(), candidates=(per_channel, *others))


@pytest.mark.parametrize(("default", "is_equalized"), [((), True), (("per-channel",), False)])
def test_an_exception_for_an_observer_keeps_the_weight_of_the_default(default, is_equalized):
    start = report([static("a", "histogram"), static("b")], repairs=Repairs(("equalize", "rounding")))
    variants = RepairChooser(start.conversions[0]).variants(Plan(default, {"a": ("histogram",)}))

    assert any("equalize" in each.repairs for each in variants) == is_equalized


@pytest.mark.parametrize(("default", "is_allowed"), [(None, True), ("int16", False), ("reduce-range", False)])
def test_an_observer_is_no_exception_to_a_default_of_another_width(default, is_allowed):
    layers = [static(name, "histogram", "int16", "reduce-range") for name in "ab"]
    builder = TableBuilder(
        report(layers).conversions[0], "squared-error", Library(lambda key: False), Freedom()
    )
    moves = builder.table(default, (), mixes_activations=True).rows[0].moves

    assert any(move.activation_key == "histogram" for move in moves) == is_allowed


def test_the_histogram_observer_gets_a_trial_though_the_weights_hide_its_gain():
    def with_a_histogram(name):
        per_channel, histogram = (plain := static(name, "histogram")).candidates
        return replace(plain, candidates=(per_channel, replace(histogram, ratios=Losses(1.01))))

    trials = TrueTrials(layers := [with_a_histogram(name) for name in "ab"])
    under_fx = replace(report(layers).conversions[0], flow="fx", config=ConfigSource("fx"))
    Search(Report("quantize.py", (under_fx,)), 0, Goal(), trials).run()

    assert [fix.everywhere for fix in trials.fixes] == [("per-channel",), ("histogram", "per-channel")]


def in_float_or_not(losses):
    """Layers of one size with integer inputs, whose only candidate is float."""
    layers = (layer(f"fc{index}", MILLION, loss) for index, loss in enumerate(losses))
    return [replace(each, formats=each.formats[:1], input_qparams=(qparams(8),)) for each in layers]


def test_slow_moves_that_pay_only_together_are_taken_under_a_size():
    """Each gains 3 dB alone and costs 3.6. Both gain 25 dB."""
    layers = in_float_or_not([0.1, 0.1, 2e-4, 2e-4, 2e-4])
    search, _ = searched(layers, Goal(max_size=SizeLimit(300, "percent", is_change=True)))

    assert set(search.best().fix.layers) == {"fc0", "fc1"}


def evenly_lossy(count=20):
    """8-bit layers, none of which gains its price in float alone."""
    return [
        replace(each, formats=(), weight_qparams=qparams(8), weight_bytes=MILLION)
        for each in in_float_or_not([0.005] * count)
    ]


def test_a_larger_size_alone_buys_float_where_the_loss_is_spread_evenly():
    search, _ = searched(evenly_lossy(), Goal(max_size=SizeLimit(150, "percent", is_change=True)))

    assert len(search.best().fix.layers) == 10


@pytest.mark.parametrize(("loss", "floats"), [(0.05, 6), (0.0005, 0)])
def test_with_no_goal_only_a_poor_model_spends_on_float_the_bytes_that_a_tied_head_frees(loss, floats):
    def eight_bits(each):
        return replace(each, formats=(), weight_qparams=qparams(8), weight_bytes=MILLION)

    head, *layers = map(eight_bits, in_float_or_not([loss] * 6 + [loss / 50] * 20))
    head = replace(head, weight_bytes=15 * MILLION, candidates=(replace(head.candidates[0], weight_bytes=0),))
    search, _ = searched([head, *layers], Goal())

    assert search.is_met
    assert len(search.best().fix.layers) == floats


def test_a_size_that_holds_the_whole_model_in_float_buys_all_but_a_tenth():
    search, _ = searched(evenly_lossy(), Goal(max_size=SizeLimit(400, "percent", is_change=True)))

    assert search.is_met
    assert len(search.best().fix.layers) in (17, 18)


def test_a_size_does_not_pay_for_a_layer_with_much_compute_and_few_weights():
    stem = replace(evenly_lossy()[0], fqn="stem", weight_count=1000, weight_bytes=1000, macs=20 * MILLION)
    stem = replace(stem, module="stem", candidates=(replace(stem.candidates[0], weight_bytes=4000),))
    search, _ = searched([stem, *evenly_lossy()], Goal(max_size=SizeLimit(150, "percent", is_change=True)))

    assert search.best().fix.layers
    assert "stem" not in search.best().fix.layers


def test_a_missed_target_does_not_settle_for_a_small_model_that_is_still_poor():
    layers = in_float_or_not([0.2, 0.1, 2e-4, 2e-4, 2e-4])
    search, _ = searched(layers, Goal(sqnr_db=90))

    assert set(search.best().fix.layers) >= {"fc0", "fc1"}


@pytest.mark.parametrize(("percent", "spends"), [(0, False), (1, False), (40, True)])
def test_a_size_within_the_free_64_kb_can_still_ask_for_a_larger_model(percent, spends):
    (start,) = report([layer("fc", 1000, 0.1)]).conversions
    assert Goal(max_size=SizeLimit(percent, "percent", is_change=True)).asks_to_spend(start) == spends


def test_a_size_buys_no_float_layer_that_gains_next_to_nothing():
    """It has 5% of the loss that int8 leaves, which is 0.2 dB."""
    layers = [replace(layer(f"blocks.{index}.up", 4 * MILLION, 0.01), candidates=()) for index in range(20)]
    head = replace(evenly_lossy()[0], planning_losses=Losses(0.2 / 256 * 0.05), alone_sqnr_db=44.1)
    head = replace(head, formats=(replace(layers[0].formats[-1], weight_bytes=MILLION, ratios=Losses(1.0)),))

    search, _ = searched([*layers, head], Goal(max_size=SizeLimit(150, "percent", is_change=True)))

    assert (search.best().fix.everywhere, search.best().fix.layers) == (("int8",), {})


@pytest.mark.parametrize(("stem_loss", "is_named"), [(0.5, True), (0.02, False)])
def test_a_size_that_allows_a_much_better_and_slower_plan_comes_with_a_target_for_it(stem_loss, is_named):
    stem = replace(evenly_lossy()[0], fqn="stem", module="stem", weight_count=1000, weight_bytes=1000)
    stem = replace(stem, macs=200 * MILLION, candidates=(replace(stem.candidates[0], weight_bytes=4000),))
    layers = [replace(stem, planning_losses=Losses(stem_loss)), *evenly_lossy()]
    goal = Goal(max_size=SizeLimit(5, "percent", is_change=True))

    search, _ = searched(layers, goal)
    target_db = search.slower_plans_reach_db()

    assert (search.best().fix.layers, target_db is not None) == ({}, is_named)
    if is_named:
        assert searched(layers, replace(goal, sqnr_db=target_db))[0].is_met


def test_repairs_spare_float_layers_once_the_loss_in_activations_is_gone():
    """In float, the first layer gains 10 dB. The last 4 dB take either repairs or 12 more float layers."""
    first, *others = evenly_lossy(21)
    first = replace(first, planning_losses=Losses(0.9), alone_sqnr_db=0.46, impact=0.9)
    layers = [replace(first, evidence=(Evidence("input", qparams(8), impact_share=1.0),))]
    weight = Evidence("weight", qparams(8), impact_share=1.0)
    layers += [replace(each, impact=0.005, evidence=(weight,)) for each in others]
    start = report(layers, repairs=Repairs(("rounding",)))

    class StayingQuantized(TrueTrials):
        def run(self, fix, depth):
            noise = sum(x.planning_losses.squared_error for x in layers if x.fqn not in fix.layers)
            (result,) = super().run(fix, depth).conversions
            return report(result.layers, noise * (0.3 if fix.repairs else 1), result.repairs)

    (search := Search(start, 0, Goal(sqnr_db=14), StayingQuantized(layers))).run()

    assert search.is_met
    assert (set(search.best().fix.layers), search.best().fix.repairs) == ({"fc0"}, ("rounding",))


@pytest.mark.parametrize(
    ("macs", "shares"), [(1, "5% of the weights"), (19, "5% of the weights, 50% of the compute")]
)
def test_a_float_layer_comes_with_its_part_of_the_compute_where_that_is_larger(macs, shares):
    first, *others = evenly_lossy()
    layers, fix = [replace(first, macs=macs * MILLION), *others], SetConfig(0, {"fc0": ("float",)})
    (start,), outcome = report(layers).conversions, Outcome(fix, TrueTrials(layers).run(fix, "output"))

    assert f"Left in float: fc0 ({shares})." in details(outcome, Goal(), [start], start)

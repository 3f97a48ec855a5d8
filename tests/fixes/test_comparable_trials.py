"""A trial counts only where it differs from the first run by its edit alone, or says why it does not."""

import json
import re
import subprocess
import sys

import pytest

from qdqlint.cli.main import main
from qdqlint.session.fixing.fixer import CannotFixError, Fixer, goal_of
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from tests.editor import Editor
from tests.fixes.test_measured_fixes import measured_offers

SCRIPT = """\
import os, random, numpy, torch
from torch import nn
from torch.ao.quantization import default_dynamic_qconfig, quantize_dynamic

model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
with torch.no_grad():
    model[0].weight[0] *= 60
    model[0].bias[0] = -1e4
batch = torch.randn(16, 32)
{before}
quantized = quantize_dynamic(model, {{nn.Linear: default_dynamic_qconfig}})
{after}
quantized(batch)
"""
UNREPEATABLE = "batch = torch.tensor(list(os.urandom(512))).view(16, 32) / 64 - 2"
DIFFERS = "The float model's output differs between two runs of the same script"


def write(project, before="", after=""):
    return project.write("quantize.py", SCRIPT.format(before=before, after=after))


def search(session):
    return Fixer(session, goal_of(session.settings, 30, None), RunCallbacks()).search()


@pytest.fixture
def qdqlint(project, monkeypatch, capsys):
    """Runs a command on the results that the shared worker has put in the cache."""
    project.write("pyproject.toml", "[tool.qdqlint]\nenv = { PYTEST_CURRENT_TEST = '' }\n")
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("QDQLINT_CACHE_DIR", str(project.cache.folder))

    def run(command, *arguments):
        status = main([command, "quantize.py", *arguments])
        return status, "".join(capsys.readouterr())

    return run


DRAWS = """
import multiprocessing, tempfile

def draws():
    torch.seed(), random.seed(), numpy.random.seed()
    generators = (
        random, random.Random(), random.Random(), numpy.random, numpy.random.RandomState(),
        numpy.random.default_rng(), numpy.random.default_rng(), numpy.random.Generator(numpy.random.Philox()),
        numpy.random.default_rng(numpy.random.SeedSequence().spawn(1)[0]),
    )
    return [torch.rand(1, dtype=torch.float64).item(), *(each.random() for each in generators)]

drawn, forking = draws() + draws(), multiprocessing.get_context("fork")
queue = forking.SimpleQueue()
for _ in range(2):
    forking.Process(target=lambda: queue.put([random.random(), *draws()])).start()
    drawn += queue.get()
print("drawn", *drawn)
print("named", os.path.basename(tempfile.mktemp()))
"""


def printed(output, label):
    return re.search(f"^{label} (.*)$", output, re.MULTILINE)[1].split()


def test_generators_without_a_seed_repeat_in_a_trial_and_differ_from_each_other(project):
    script = write(project, DRAWS)
    session, output = project.analyze(), []
    first = project.output
    TrialRunner(session).execute(
        {str(script): "import json\n" + script.read_text()}, RunCallbacks(output=output.append)
    )

    assert printed("".join(output), "drawn") == printed(first, "drawn")
    assert printed("".join(output), "named") != printed(first, "named")
    project.analyze()
    assert len({*printed(first, "drawn"), *printed(project.output, "drawn")}) == 2 * 42


@pytest.mark.no_torch
def test_a_script_with_its_own_seeds_draws_what_it_draws_without_us(project):
    script = project.write(
        "quantize.py",
        """
        import random, numpy
        random.seed(1), numpy.random.seed(2)
        generators = random, numpy.random, random.Random(0), numpy.random.default_rng(0)
        random.Random(), numpy.random.default_rng()
        print("drawn", *(each.random() for each in generators))
        """,
    )
    project.analyze()
    plain = subprocess.check_output([sys.executable, script], text=True)
    assert printed(project.output, "drawn") == printed(plain, "drawn")


def test_an_accelerator_gets_the_seed_when_it_starts_and_not_before(project):
    project.write(
        "quantize.py",
        """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"  # A new interpreter, which has looked for no GPU yet.
        import torch
        assert not torch.cuda.is_initialized()
        torch.cuda.random.device_count = lambda: 2
        torch.cuda.default_generators = torch.Generator(), torch.Generator()
        for call, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
            call()
        print("seeds", *(each.initial_seed() for each in (torch, *torch.cuda.default_generators)))
        """,
    )
    project.analyze()
    cpu, *devices = printed(project.output, "seeds")
    assert devices == [cpu, cpu]


def test_a_fix_leaves_the_fingerprint_alone_at_any_depth(project):
    session = project.copy("weight_range").analyze()
    (run,) = session.record.report.conversions
    script = project.root / "quantize.py"
    edited = script.read_text().replace("_config())", "_config(is_per_channel=True))")
    trials = TrialRunner(session)
    (fixed,) = trials.execute({str(script): edited}, RunCallbacks()).conversions
    assert fixed.output.sqnr_db > run.output.sqnr_db + 5
    assert not fixed.fingerprint.differs_from(run.fingerprint)

    flipped = edited.replace("16) for", "16).flip(0) for")
    (other,) = trials.execute({str(script): flipped}, RunCallbacks()).conversions
    assert other.fingerprint.differs_from(run.fingerprint), "the same values in another order"


async def test_other_data_in_every_run_leaves_estimates_and_says_why(project, qdqlint):
    write(project, UNREPEATABLE)
    session = project.analyze()
    offers = measured_offers(session)
    assert offers
    for offer in offers:
        assert (offer.measured, offer.is_pending) == (None, False)
        assert offer.not_measured.startswith(f"quantize.py:11: {DIFFERS}")
    with pytest.raises(CannotFixError, match=f"quantize.py:11: {DIFFERS}"):
        search(session)

    _, text = qdqlint("check", "--verify-fixes")
    assert "(estimate: " in text
    assert f"= not measured: quantize.py:11: {DIFFERS}" in text
    fix = json.loads(qdqlint("check", "--format", "json")[1])["diagnostics"][0]["fixes"][0]
    assert (fix["measured"], DIFFERS in fix["not_measured"]) == (False, True)

    editor = await Editor(project.root).start(project.cache.folder)
    try:
        editor.open("quantize.py")
        (diagnostic,) = await editor.until(lambda: editor.diagnostics("quantize.py", "low-sqnr"))
        action = (await editor.actions("quantize.py", diagnostic.range))[0]
    finally:
        await editor.stop()
    assert action.edit
    assert not action.disabled
    assert "(estimate: " in action.title
    assert DIFFERS in action.title


def test_an_edit_may_itself_change_the_float_output(project):
    write(project, after="batch[:, :8] = quantized(batch)")
    offers = measured_offers(session := project.analyze())
    first, trial = (
        session.record.report.conversions[0],
        TrialRunner(session).stored(offers[0].edited_sources).conversions[0],
    )
    assert trial.fingerprint.differs_from(first.fingerprint)
    assert all(offer.measured for offer in offers)


@pytest.mark.recorded
def test_a_trial_that_crashes_after_its_conversion_is_not_offered_and_fix_counts_it(project):
    write(project, after="assert type(quantized[0]) is not nn.Linear, 'left in float'")
    actions = [offer.action for offer in measured_offers(project.analyze())]
    assert "Use per-channel weights for 0" in actions
    assert "Keep 0 in float" not in actions

    write(project, after="assert quantized[0].weight().q_scale(), 'unreachable'")
    outcome = search(project.analyze())
    assert not outcome.reached
    account = "\n".join(outcome.summary)
    assert re.search(r"^(\d+) of \d+ trials failed:$", account, re.MULTILINE), account
    assert "  quantize.py:12: the edited script fails: " in account


def test_a_script_that_fails_in_any_second_run_ends_the_search_at_once(project):
    write(project, "assert not os.path.exists('done'), 'done already'; open('done', 'w').close()")
    session, steps = project.analyze(), []
    fixer = Fixer(
        session, goal_of(session.settings, 30, None), RunCallbacks(progress=lambda *at: steps.append(at))
    )
    with pytest.raises(CannotFixError, match=r"done") as raised:
        fixer.search()
    assert {message.partition(":")[0] for message, _ in steps} == {"Planning", "Trial 1"}
    assert raised.value.location.line == 10


@pytest.mark.recorded
def test_a_refused_trial_ends_the_search_and_leaves_the_offers(project):
    write(project)
    session = project.analyze()
    session.settings = project.session(env={"OTHER": "program"}).settings
    with pytest.raises(CannotFixError, match="The script was not run"):
        search(session)
    offers = measured_offers(session)
    assert offers
    assert all("The script was not run" in offer.not_measured and offer.estimate for offer in offers)

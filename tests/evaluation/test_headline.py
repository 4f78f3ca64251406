"""The one figure of robustness, and the gate on it."""

import re
import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wscat_jax
from benchmarks.headline import coverage, wrong_passes
from launch import main
from tests.support import attack_that, linear_problem, read_results, truly_robust
from wscat_jax.attacks.registry import ATTACKS, Attack
from wscat_jax.evaluation import headline
from wscat_jax.report import robust_figure, summary, verdicts
from wscat_jax.results import accuracy_interval

MODEL, IMAGES, LABELS = linear_problem(size=400)
ROWS = np.arange(400)


def estimate(short, autoattack, sample_size=None):
    columns = {"apgd_adaptive": np.array(short, bool), "autoattack": np.array(autoattack, bool)}
    size = len(autoattack) if sample_size is None else sample_size
    return headline.estimate(np.ones(len(short), bool), columns, size)


def measure(**options):
    """Evaluates with samples of the first rows, so that a test can choose what they hold."""
    options = {"epsilon": 0.01, "batch_size": 16, "is_shuffled": True} | options
    return wscat_jax.evaluate(MODEL, IMAGES, LABELS, **options)


@pytest.fixture
def attacks_break(monkeypatch):
    """Sets the rows that the adaptive attack and AutoAttack break. Gives those that Square gets."""
    attacked = []

    def square(rows):
        attacked.extend(rows)
        return rows < 0

    def set_rows(short, autoattack):
        for name in ("fgsm", "pgd", "apgd_targeted", "fab_targeted"):
            monkeypatch.setitem(ATTACKS, name, attack_that(lambda rows: rows < 0))
        monkeypatch.setitem(ATTACKS, "apgd_adaptive", attack_that(lambda rows: short[rows]))
        monkeypatch.setitem(ATTACKS, "apgd_ce", attack_that(lambda rows: autoattack[rows]))
        monkeypatch.setitem(ATTACKS, "square", attack_that(square)._replace(slow=True))
        return attacked

    return set_rows


def test_it_is_the_product_of_two_shares():
    found = estimate([1, 0] * 50, [1, 0, 0, 0, 1, 1, 1, 0])
    assert found["worst_case"].accuracy["robust"] == 50 * 3 / 4
    assert found["worst_case"].num_images == {"natural": 100, "robust": 100}
    assert (found["headline"]["kind"], found["headline"]["num_in_sample"]) == ("estimate", 4)


def test_it_is_measured_if_autoattack_saw_every_survivor_and_a_bound_if_it_saw_none():
    found = estimate([1] * 4 + [0] * 6, [1, 1, 0, 1])
    assert found["headline"]["kind"] == "measured"
    assert found["worst_case"].interval["robust"] == accuracy_interval(30, 10)
    for sample in ([], [0, 0]):
        found = estimate([0, 0, 1, 1], sample)
        assert (found["headline"]["kind"], found["worst_case"].accuracy["robust"]) == (
            "upper bound",
            50,
        )


def test_what_a_gate_found_beyond_the_sample_only_caps_it():
    def robust(beyond):
        return estimate([1] * 100, [1, 1, 1, 0, *beyond], 4)["worst_case"].accuracy["robust"]

    assert (robust([1] * 60), robust([0] * 10), robust([0] * 60)) == (75, 75, 39)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=30), st.data())
def test_it_never_exceeds_what_nothing_broke(outcomes, data):
    short, autoattack = np.transpose(outcomes)
    seen = data.draw(st.integers(0, len(short)))
    found = estimate(short, autoattack[:seen], data.draw(st.integers(0, seen)))
    robust, (low, high) = (part["robust"] for part in [*found["worst_case"].to_dict().values()][:2])
    unbroken = short & (autoattack | (np.arange(len(short)) >= seen))
    assert 0 <= low <= robust <= high <= 100
    assert robust <= 100 * unbroken.mean() + 1e-9
    assert 100 * found["robust"].mean() == pytest.approx(robust)
    assert not found["robust"][~unbroken].any()


@pytest.mark.parametrize(
    ("size", "sample_size", "surviving", "missed", "widest"),
    [
        (713, 32, 0.5, 0, 16),
        (713, 32, 2 / 3, 1 / 4, 35),
        (713, 32, 0.05, 0, 8),
        (713, 32, 0.05, 1 / 3, 8),  # One sample in five holds no survivor.
        (10_000, 32, 0.05, 0.9, 6),
        (10_000, 8, 0.9, 0.02, 45),  # Wilson's interval of the sample would cover 88% here.
    ],
)
def test_its_interval_covers_both_samplings(size, sample_size, surviving, missed, widest):
    found = coverage(size, sample_size, surviving, missed, trials=500)
    assert found["covered %"] >= 93
    assert found["width"] < widest


def test_a_sample_without_a_survivor_rules_out_no_lower_figure(attacks_break):
    attacks_break(ROWS < 8, ROWS < 0)
    results = measure(attacks="apgd_adaptive,autoattack", num_slow_images=8)
    assert results.worst_case.accuracy["robust"] == 98
    assert results.worst_case.interval["robust"] == pytest.approx([0, 98.98], abs=0.01)
    assert "held no survivor" in summary.describe_robust(results)
    assert "AutoAttack has not tested it" in verdicts.verdict(results)[0]


def test_without_autoattack_a_reports_small_sample_is_not_extrapolated(attacks_break, monkeypatch):
    attacks_break(ROWS >= 200, ROWS < 0)
    monkeypatch.setitem(
        ATTACKS,
        "pgd",
        Attack(run=lambda batcher, batch, _: (batch.images, np.zeros(len(batch.labels), bool))),
    )
    results = measure(attacks="apgd_adaptive", num_report_images=4)
    assert results.headline["kind"] == "upper bound"
    assert results.worst_case.accuracy["robust"] == 100 * (200 - 4) / 400
    assert results.worst_case.interval["robust"] == accuracy_interval(49, 400)
    np.testing.assert_array_equal(results.robust, (ROWS >= 4) & (ROWS < 200))


def test_the_adaptive_attack_is_a_default_and_finds_the_truth_of_a_linear_model():
    results = wscat_jax.evaluate(MODEL, IMAGES, LABELS, epsilon=0.04, attacks="apgd_adaptive")
    truth = truly_robust(MODEL, IMAGES, LABELS, 0.04)
    np.testing.assert_array_equal(results.outcomes["apgd_adaptive"], truth)
    assert f"at most {100 * truth.mean():.1f}% of 400" in verdicts.verdict(results)[0]
    assert "apgd_adaptive" in wscat_jax.evaluate.__kwdefaults__["attacks"]


def test_an_image_that_was_broken_once_stays_broken(attacks_break, tmp_path):
    attacks_break(ROWS < 0, ROWS % 40 > 0)
    first = measure(attacks="autoattack", num_slow_images=80, cache=tmp_path / "cache.npz")
    later = measure(attacks="fgsm", cache=tmp_path / "cache.npz", fail_under=50)
    assert (first.worst_case.accuracy["robust"], later.accuracy["fgsm"]) == (2.5, 100)
    assert later.worst_case == first.worst_case
    assert not later.gate["passed"]
    assert summary.blocks(later)[0][1][0][:2] == ("Robust", "2.50")


def test_pgd_takes_fewer_images_only_beside_the_adaptive_attack(attacks_break):
    attacks_break(ROWS < 0, ROWS < 0)
    sizes = measure(attacks="pgd,apgd_adaptive", num_pgd_images=32).num_images
    assert sizes == {"natural": 400, "pgd": 32, "apgd_adaptive": 400}
    assert measure(attacks="pgd", num_pgd_images=32).num_images["pgd"] == 400


def test_the_gate_goes_by_all_images_and_not_by_the_first(attacks_break):
    broken = np.concatenate([ROWS[:64] < 23, ROWS[64:] % 2 == 0])
    attacked = attacks_break(broken, broken)
    results = measure(attacks="apgd_adaptive", num_images=64, fail_under=58)
    assert results.accuracy["apgd_adaptive"] > 64
    assert not results.gate["passed"]
    assert "at most 52.25% of the 400" in results.gate["reason"]
    assert not attacked


def test_the_gate_is_not_misled_by_easy_images_that_come_first(attacks_break):
    attacks_break(ROWS < 0, ROWS >= 140)
    assert not measure(attacks="", fail_under=80, is_shuffled=False).gate["passed"]
    assert measure(attacks="", fail_under=80, is_shuffled=True).gate["passed"]  # It was misled.


@pytest.mark.parametrize(("threshold", "passed"), [(20, True), (75, True), (75.1, False)])
def test_the_gate_attacks_as_many_as_it_takes(threshold, passed, attacks_break):
    attacked = attacks_break(ROWS < 0, ROWS % 4 == 1)
    results = measure(attacks="", fail_under=threshold)
    assert results.gate["passed"] == passed
    assert (len(attacked) < 40) == (threshold == 20)
    assert results.headline["kind"] == ("upper bound" if threshold == 20 else "measured")


def test_the_gate_fails_as_soon_as_too_many_are_broken(attacks_break):
    attacked = attacks_break(ROWS < 0, ROWS % 4 == 1)
    assert not measure(attacks="", fail_under=99).gate["passed"]
    assert 0 < len(attacked) < 40


@pytest.mark.parametrize(("total", "needed"), [(60, 59), (100, 80), (100, 20)])
def test_the_gate_seldom_passes_wrongly(total, needed):
    assert wrong_passes(total, needed) < 1e-3


def test_the_gate_never_passes_a_model_that_is_not_to_be_used():
    options = {"epsilon": 0.01, "attacks": "fgsm", "fail_under": 0}
    constant = wscat_jax.evaluate(lambda x: 0 * MODEL(x) + np.arange(4), IMAGES, LABELS, **options)
    one_image = wscat_jax.evaluate(MODEL, IMAGES[:1], LABELS[:1], **options)
    assert constant.accuracy["fgsm"] == 100 * np.mean(LABELS == 3)
    for results in (constant, one_image):
        assert "do not use it" in verdicts.verdict(results)[0]
        assert not results.gate["passed"]


def test_the_figure_of_all_images_is_logged_before_autoattack_starts(attacks_break, caplog):
    logged_before = []

    def first_member(rows):
        logged_before.append(caplog.text)
        return rows < 0

    attacks_break(ROWS % 4 == 0, ROWS < 0)
    ATTACKS["apgd_ce"] = attack_that(first_member)  # The fixture puts the real one back.
    with caplog.at_level("INFO", "wscat_jax"):
        results = measure(attacks="autoattack,apgd_adaptive", num_slow_images=8)
    assert "75.00% of all 400 images" in logged_before[0]
    assert list(results.accuracy) == ["natural", "autoattack", "apgd_adaptive"]


def test_the_summary_splits_the_interval_and_names_the_attack_that_broke_a_survivor(
    attacks_break, tmp_path
):
    attacks_break(ROWS % 2 == 0, ROWS < 0)
    ATTACKS["fab_targeted"] = attack_that(lambda rows: np.isin(rows, [2, 3, 301]))
    cache = tmp_path / "cache.npz"
    results = measure(attacks="apgd_adaptive,autoattack", num_slow_images=20, cache=cache)
    assert results.headline["broken_in_sample"] == {"fab_targeted": 1}
    low, high = results.worst_case.interval["robust"]
    from_test_set = np.ptp(accuracy_interval(45, 400))
    text = " ".join(summary.as_text(results).split())
    assert f"{from_test_set:.1f} come from the test set" in text
    assert f"{high - low - from_test_set:.1f} come from AutoAttack's sample" in text
    assert "FAB-T broke 1" in text

    again = measure(attacks=robust_figure.follow_up_attacks(results), cache=cache)
    assert again.worst_case.accuracy["robust"] == 100 * 198 / 400
    assert again.headline["broken_in_sample"] == {}
    assert "evaluate again" not in " ".join(robust_figure.explain(again))


def test_outcomes_and_classes_have_the_robust_figure(attacks_break):
    is_broken = (LABELS == 2) | (ROWS % 10 == 0)
    attacks_break(is_broken, 1 + np.argmin(is_broken[1:]) == ROWS)
    options = {"class_names": list("abcd"), "attacks": "apgd_adaptive,autoattack"}
    measured = measure(**options, is_shuffled=False)
    assert measured.outcomes["robust"].sum() == (~is_broken).sum() - 1
    assert not measured.outcomes["robust"][is_broken].any()
    np.testing.assert_array_equal(measured.rows_of("robust"), ROWS)
    assert 'the worst class is "c", at 0.0%' in robust_figure.explain(measured)[0]

    for results in (measured, measure(**options, num_slow_images=20)):
        overall = np.average(results.per_class["robust"], weights=np.bincount(LABELS))
        assert overall == pytest.approx(results.worst_case.accuracy["robust"])


def test_the_printed_command_runs_the_stronger_attack_on_all_images(
    monkeypatch, finished, no_report, caplog
):
    for name in ("apgd_adaptive", "apgd_targeted", "fab_targeted", "square"):
        monkeypatch.setitem(ATTACKS, name, attack_that(lambda rows: rows < 0))
    monkeypatch.setitem(ATTACKS, "apgd_ce", attack_that(lambda rows: rows % 2 == 0))
    flags = "--config.eval.attacks=apgd_adaptive,autoattack", "--config.eval.num_slow_images=20"
    with caplog.at_level("INFO", "wscat_jax"):
        main.run(["evaluate", f"--workdir={finished}", "--epsilon=0.02", *flags])
    (command,) = re.findall(r"^wscat (evaluate .*)$", caplog.text, re.MULTILINE)
    main.run(shlex.split(command))
    results = read_results(finished / "epsilon-0.02")
    assert results["num_images"] == {"natural": 101, "apgd_adaptive": 101, "apgd_ce": 101}
    assert results["worst_case"]["accuracy"]["robust"] <= results["accuracy"]["apgd_ce"] < 51

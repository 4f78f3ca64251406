import pytest

from tests.support import make_results, make_scores, read_results
from wscat_jax.report import summary, verdicts
from wscat_jax.workdir.migration import open_run
from wscat_jax.workdir.paths import Workdir

TEACHER_ON_TEST = {"teacher_test_accuracy": 75, "teacher_test_num_images": 512}


def verdict(natural=70, pgd=45, attack="pgd", **info):
    results = make_results(
        {"natural": natural} | ({attack: pgd} if pgd else {}),
        worst_case=pgd and make_scores({"natural": natural, "robust": pgd}, 700),
        baseline={"label": "hat", "accuracy": 18.7},
        run={"method": "standard", "teacher_num_images": 200} | info,
    )
    return " ".join(verdicts.verdict(results))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({}, "Under attack, the model is right on at most 45.0% of 700 test images."),
        ({}, '70.0% of 700. Always answering "hat" gets 18.7%.'),
        ({}, "but AutoAttack has not tested it"),
        ({"attack": "autoattack"}, "even under attack"),
        ({"natural": 20, "pgd": 9}, "do not use it"),
        ({"pgd": 20}, "only while nobody attacks it"),
        ({"pgd": None}, "has not been attacked"),
        ({"adversarial_training": False}, "standard trains without an attack"),
        ({"num_unlabeled": 0}, "add unlabelled ones"),
        ({"uses_unlabeled": False}, "use the unlabelled ones"),
        ({"natural": 95}, "main limit is the attack"),
        ({"teacher_accuracy": 90}, "falls short of its teacher"),
        ({"natural": 25, "teacher_accuracy": 47}, "main limit is its training"),
        ({"teacher_accuracy": 75}, "use custom:finetune"),
        ({"teacher_accuracy": 75, "outside_data": "x"}, "Next, label the first images"),
        ({"teacher_accuracy": 90, **TEACHER_ON_TEST}, "is right on 75.0% of 512 test"),
        ({"validation_accuracy": 85, "validation_num_images": 400}, "test images differ"),
        ({"validation_accuracy": 85, "validation_num_images": 20}, "main limit is unclear"),
        ({"validation_accuracy": 77, "validation_num_images": 2000}, "main limit is unclear"),
    ],
)
def test_the_verdict_follows_the_figures(case, words):
    assert words in verdict(**case)


def test_an_audit_gets_no_advice_on_training():
    assert "Next" not in verdict(train_seconds=None)


def test_the_terminal_and_the_top_of_the_page_give_it(folder_run):
    results, page = read_results(folder_run), (folder_run / "report.html").read_text()
    assert results["baseline"] == {"label": "=1+1", "accuracy": pytest.approx(100 * 10 / 18)}
    assert " ".join(results["verdict"]) in " ".join(
        summary.as_text(open_run(Workdir(folder_run)).results()).split()
    )
    assert page.index("Always answering") < page.index("<table>")

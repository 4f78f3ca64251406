import pytest

from tests.support import read_results
from wscat_jax import report
from wscat_jax.report import summary


def verdict(natural=70, pgd=45, defended=True, **facts):
    accuracy = {"natural": natural, "fgsm": 60, "pgd": pgd} if pgd else {"natural": natural}
    results = {
        "accuracy": accuracy,
        "interval": {name: [value - 3, value + 3] for name, value in accuracy.items()},
        "num_images": dict.fromkeys(accuracy, 700),
        "baseline": {"label": "hat", "accuracy": 18.7},
        "method": "standard",
        "train_seconds": 1,
        "num_labeled": 200,
        "num_unlabeled": 2000,
        "teacher_num_images": 200,
    }
    return " ".join(report.verdict(results | facts, defended=defended))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({}, '45.0% of 700 under PGD. Always answering "hat" gets 18.7%.'),
        ({}, "even under attack"),
        ({"natural": 20, "pgd": 9}, "do not use it"),
        ({"pgd": 20}, "only while nobody attacks it"),
        ({"pgd": None}, "has not been attacked"),
        ({"defended": False}, "standard trains without an attack"),
        ({"num_unlabeled": 0}, "add unlabelled ones"),
        ({"natural": 95}, "What limits it is the attack"),
        ({"teacher_accuracy": 90}, "falls short of its teacher"),
        ({"teacher_accuracy": 75}, "use custom:pretrained"),
        ({"teacher_accuracy": 75, "outside_data": "x"}, "Next, label the first images"),
    ],
)
def test_the_verdict_follows_the_figures(case, words):
    assert words in verdict(**case)


def test_an_audit_gets_no_advice_on_training():
    assert "Next" not in verdict(train_seconds=None)


def test_the_terminal_and_the_top_of_the_page_give_it(folder_run):
    results, page = read_results(folder_run), (folder_run / "report.html").read_text()
    assert results["baseline"] == {"label": "=1+1", "accuracy": pytest.approx(100 * 10 / 18)}
    assert " ".join(results["verdict"]) in " ".join(summary.as_text(results).split())
    assert page.index("Always answering") < page.index("<table>")

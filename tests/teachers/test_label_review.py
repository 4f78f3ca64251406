import numpy as np
import pytest

from tests.support import read_results
from wscat_jax.teachers import label_review
from wscat_jax.teachers.pseudo_labels import LabeledPredictions, PseudoLabels

SHARES = np.array([[0.9, 0.1], [0.55, 0.45], [0.6, 0.4], [0.05, 0.95], [0.3, 0.7]])


def test_the_closest_calls_come_first_and_the_classes_take_turns():
    assert label_review.least_certain(SHARES).tolist() == [1, 4, 2, 3, 0]


def test_names_stay_text_and_arrays_go_by_their_rows():
    pseudo = PseudoLabels(np.arange(5, 10), SHARES, 0)
    header, first, *_ = label_review.to_label(
        pseudo, ["=a", "b"], [f"@{n},x" for n in range(10)]
    ).split()
    assert (header, first) == ("path,label,guess,confidence", "\"'@6,x\",,'=a,0.5500")
    assert label_review.to_label(pseudo, "ab", ()).split()[:2] == [
        "row,label,guess,confidence",
        "6,,a,0.5500",
    ]


def test_only_clear_contradictions_are_doubted_and_only_unseen_answers_are_scored():
    labels = np.array([1, 1, 0, 0, 1])
    check = LabeledPredictions(np.arange(5), SHARES, np.array([True, True, True, False, True]))
    assert label_review.doubtful_labels(check, labels, "ab", ()).split()[1:] == [
        "3,a,b,0.9500",
        "0,b,a,0.9000",
    ]
    score = label_review.score(PseudoLabels(np.arange(5), SHARES, 0, check), labels)
    assert (score.accuracy, score.num_images) == (50, 4)


@pytest.mark.parametrize(("accuracy", "classes", "weak"), [(23, 10, 1), (60, 10, 0), (60, 2, 1)])
def test_a_weak_teacher_is_warned_of(accuracy, classes, weak, caplog):
    probs = np.eye(classes)[(np.arange(100) >= accuracy).astype(int)]
    check = LabeledPredictions(np.arange(100), probs, np.ones(100, bool))
    score = label_review.score(PseudoLabels(check.rows, probs, 0, check), np.zeros(100, int))
    assert len(score.warnings) == caplog.text.count("custom:finetune") == weak


def test_a_trained_teacher_is_scored_on_the_validation_images(unbroken):
    assert read_results(unbroken)["teacher_num_images"] == 40
    assert (unbroken / "to_label.csv").read_text().count("\n") == 1 + 176
    assert (unbroken / "doubtful_labels.csv").exists()

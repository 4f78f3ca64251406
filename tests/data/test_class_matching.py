import pytest

from wscat_jax.data.class_matching import match
from wscat_jax.utils.errors import UserError

NUMBERS = list(map(str, range(12)))
IMAGENET = ["tench, Tinca tinca", "great white shark, man-eater", "crane", "crane"]


@pytest.mark.parametrize(
    ("model_classes", "data_classes", "logits"),
    [
        (NUMBERS, sorted(NUMBERS), [0, 1, 10, 11, *range(2, 10)]),
        (NUMBERS, ["007", "011"], [7, 11]),
        (["dog", "cat"], ["Cat", "Dog"], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (IMAGENET, ["great_white_shark", "tench"], [1, 0]),
        (IMAGENET, ["3"], [3]),
        (["0", "1"], ["cat", "dog"], [0, 1]),
        (IMAGENET, ["2", "tench"], [2, 0]),
        (IMAGENET, ["n01440764", "n01484850", "n02012849", "n03126707"], [0, 1, 2, 3]),
        (["Cardigan, Welsh corgi", "cardigan"], ["cardigan", "Cardigan"], [1, 0]),
    ],
)
def test_classes_are_matched_by_name_or_number(model_classes, data_classes, logits):
    matching = match(model_classes, data_classes, is_sorted=True)
    assert matching.logits == logits
    assert len(matching.names) == len(model_classes)
    assert f"{data_classes[0]} is {logits[0]}" in matching.description


@pytest.mark.parametrize(
    ("model_classes", "data_classes"),
    [
        (["dog", "cat"], ["bird", "fish"]),
        (IMAGENET, ["crane", "tench"]),
        (NUMBERS, sorted(str(number + 1) for number in range(12))),
        (NUMBERS, ["cat", "dog"]),
        (["cat", "dog"], ["Cat", "cat"]),
        (["Cardigan, Welsh corgi", "cardigan", "tench"], ["Cardigan", "tench"]),
        (["Cardigan", "cardigan", "tench"], ["Cardigan", "tench"]),
        (IMAGENET, ["n01440764", "n01484850"]),
    ],
)
def test_an_order_by_chance_is_refused(model_classes, data_classes):
    with pytest.raises(UserError, match="do not each match one of the model's"):
        match(model_classes, data_classes, is_sorted=True)

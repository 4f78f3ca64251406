"""How the values of config keys are parsed, and are written for people."""

import pytest

from wscat_jax.utils.errors import UserError
from wscat_jax.utils.keys import Key
from wscat_jax.utils.numbers import format_epsilon


@pytest.mark.parametrize(
    ("epsilon", "text"),
    [
        (8 / 255, "8/255"),
        (0.75 * (2 / 255), "1.5/255"),
        (0.2, "0.2"),
        (0.75 * 0.2, "0.15"),  # In floats it is a little more, and it also equals 38.25/255.
        (1.5 * 0.2, "0.3"),
        (0.031, "0.031"),
        (0.0, "0"),
    ],
)
def test_epsilon_is_written_as_the_field_writes_it(epsilon, text):
    assert format_epsilon(epsilon) == text


def test_a_boolean_key_takes_four_spellings_in_any_case():
    key = Key(False, "", field="flip")
    assert [key.parse(text) for text in ("True", "1", "FALSE", "0")] == [True, True, False, False]
    with pytest.raises(UserError, match="flip is 'yes', but must be of type bool"):
        key.parse("yes")

"""How the values of config keys are written for people."""

import pytest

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

"""Parses and formats numbers as people write them, such as 8/255."""

import math

MAX_DECIMAL_LENGTH = 8  # A radius whose decimal has more characters reads better as a fraction.


def number(text: str) -> float:
    """Returns the value of a decimal or of a fraction such as 8/255, or raises `ValueError`."""
    numerator, slash, denominator = text.partition("/")
    if not slash:
        return float(text)
    try:
        return float(numerator) / float(denominator)
    except ArithmeticError as error:
        raise ValueError(text) from error


def number_list(text: str) -> tuple[float, ...]:
    """Returns the numbers in a list such as "0.5,0.5", "1/255 2/255" or "(0.1, 0.2)"."""
    parts = text.strip("()[]").replace(",", " ").split()
    return tuple(number(part) for part in parts)


def format_epsilon(epsilon: float) -> str:
    """Returns a radius as the field writes it: 8/255, unless it is a short decimal such as 0.2."""
    decimal = f"{epsilon:.8g}"
    grey_levels = round(255 * epsilon, 2)
    is_fraction_exact = math.isclose(grey_levels, 255 * epsilon, rel_tol=1e-7)
    if len(decimal) > MAX_DECIMAL_LENGTH and is_fraction_exact:
        return f"{grey_levels:g}/255"
    return decimal

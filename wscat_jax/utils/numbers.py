"""Numbers as people write them."""

import math


def number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except ArithmeticError as error:
        raise ValueError(text) from error


def number_list(text: str) -> tuple[float, ...]:
    return tuple(map(number, text.strip("()[]").replace(",", " ").split()))


def format_epsilon(epsilon: float) -> str:
    """As the field writes it: 8/255, unless it is a short decimal such as 0.2."""
    levels, decimal = round(255 * epsilon, 2), f"{epsilon:.8g}"
    is_fraction = len(decimal) > 8 and math.isclose(levels, 255 * epsilon, rel_tol=1e-7)
    return f"{levels:g}/255" if is_fraction else decimal

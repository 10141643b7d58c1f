"""Numbers in running text."""


def plain_number(value: float) -> str:
    """Write a number with three or more significant digits, and thousands marks."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

"""How reports write numbers."""


def p_text(p_value: float) -> str:
    """No model of the null is good to more places than this."""
    return "below 1e-09" if p_value < 1e-9 else f"{p_value:.2g}"

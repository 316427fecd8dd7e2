"""Which way each metric of a loss improves."""

HIGHER_IS_BETTER = {"loss": False, "mae": False, "accuracy": True, "agreement": True}


def score(metric: str, value: float) -> float:
    """The value, signed so that lower is better."""
    return -value if HIGHER_IS_BETTER[metric] else value

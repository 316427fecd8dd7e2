"""A metric for `ortgrad evaluate --text-metric examples/chat_metrics.py:valid_json`."""

import json


def valid_json(predictions: list[str], references: list[str]) -> list[bool]:
    """Whether each answer is a JSON object that names a package."""
    return [_names_a_package(text) for text in predictions]


def _names_a_package(text: str) -> bool:
    try:
        return isinstance(json.loads(text)["package"], str)
    except (ValueError, KeyError, TypeError):
        return False

"""Checks ortgrad's values and speed on a GPU. See docs/gpu-check.md."""

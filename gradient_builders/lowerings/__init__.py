"""Operators decomposed into simpler ones, or into those of opset 21."""

"""Operators said with simpler ones, or with those of opset 21."""

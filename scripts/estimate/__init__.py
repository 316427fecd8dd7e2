"""Estimates of a training step on a GPU, from its graph alone."""

"""Sliding windows: their geometry, and the gradients of a convolution."""

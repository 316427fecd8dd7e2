"""Sliding windows: their geometry, and the forms that a convolution and its gradients can take."""

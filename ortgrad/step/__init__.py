"""A training step as a graph, and the layout of its state."""

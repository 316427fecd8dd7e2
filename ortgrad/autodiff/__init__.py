"""Differentiating graphs, without knowing the derivative of any operator."""

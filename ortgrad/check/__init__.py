"""Comparing gradients with finite differences."""

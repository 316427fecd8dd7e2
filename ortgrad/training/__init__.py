"""Losses, optimizers and the training step, all as graphs."""

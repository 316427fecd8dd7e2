"""Evaluating and predicting with a model as it is served: with no backward pass and no state."""

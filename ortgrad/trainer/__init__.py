"""Running what `ortgrad.step` builds.

trainer      the public `Trainer`, with `arrays` for parameters and gradients by name
feeding      what the model and its loss ask of a batch
backend      the one way from a graph to a session
state        all that lasts from step to step; `checkpoint` puts it in a file
engine       a step: the gradient run, then `updater`'s check and update, or `accumulator`
inference    evaluation and prediction
fit          the loop over epochs, with `progress` and `signals`
distributed  the same step on several `ranks`, with PyTorch to carry the gradients
convert      a step that runs without ortgrad
"""

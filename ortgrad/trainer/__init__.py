"""Running what `ortgrad.step` builds.

trainer      the public `Trainer`, with `arrays` for parameters and gradients by name
feeding      what the model and its loss ask of a batch
backend      the one way from a graph to a session
state        the buffers of the step's layout; `checkpoint` puts them in a file
engine       a step: `whole_step` in one run, or the gradient run and then `updater`'s runs
inference    evaluation and prediction
fit          the loop over epochs, with `progress`, `callback` and `signals`
distributed  what an engine in a `process_group` is given, with PyTorch to carry the gradients
"""

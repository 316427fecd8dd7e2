"""Running what `ortgrad.training` builds.

backend      the one way from a graph to a session
state        the buffers that last from step to step
engine       a step: the gradient run, then the check and the update run (`updater`)
trainer      the public `Trainer`
fit          the loop over epochs, with `callbacks`
checkpoint   all of the state, in one file
convert      a step that runs without ortgrad
"""

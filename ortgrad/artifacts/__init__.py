"""Training steps that are written for other runtimes."""

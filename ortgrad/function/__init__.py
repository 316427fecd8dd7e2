"""Running a model's forward and backward passes, one call at a time."""

"""From a graph that says what to compute to a model that computes it well."""

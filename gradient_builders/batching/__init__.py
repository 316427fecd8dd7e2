"""How each operator runs on a whole batch of examples at once, for `vmap`."""

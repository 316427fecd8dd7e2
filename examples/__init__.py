"""A regular package, so that no installed one of this name, such as that of Opacus, hides it."""

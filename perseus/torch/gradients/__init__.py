"""Only for the pickled optimizers of format 1, which name this package."""

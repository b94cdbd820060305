"""An elastic state's commits on disk. docs/checkpoints.md has the guarantees and the format."""

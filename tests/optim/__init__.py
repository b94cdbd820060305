"""The extensions around a step, and LAMB."""

"""Measures any classifier under attack. It knows nothing of runs, configs or Flax."""

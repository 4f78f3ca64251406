"""Runs a function over images, devices and hosts. It knows nothing of attacks or training."""

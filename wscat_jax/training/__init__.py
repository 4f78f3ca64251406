"""Trains one network: the pure step, the host's loop, its input, checkpoints and history."""

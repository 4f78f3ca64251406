"""Trains one network.

A `stage.Stage` describes the training. `loop.train` carries it out on the host: it feeds batches to
the compiled step of `step.py`, validates, logs the history, and writes checkpoints.
"""

"""Measures a trained classifier: attacks over a test set, their scores, and the theory."""

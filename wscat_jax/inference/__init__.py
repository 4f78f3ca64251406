"""Uses a trained classifier: predicts with it, and exports it."""

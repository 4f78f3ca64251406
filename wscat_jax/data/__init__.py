"""From files to batches: sources, splits, batch order and augmentation."""

"""From files to examples: sources, splits and augmentation."""

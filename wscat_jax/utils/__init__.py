"""Helpers that know nothing of training: errors, files, config keys, plugins and progress bars."""

"""Plumbing that knows nothing of training: errors, files, progress, hosts and keys."""

"""Presents one model's results: as a table, a verdict in words, and a page with charts."""

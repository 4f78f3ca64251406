"""Loads an external model, which was trained elsewhere, and checks that it is read rightly."""

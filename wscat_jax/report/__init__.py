"""The table and the page of one model's results."""

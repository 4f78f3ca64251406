"""The command line, `wscat`. Start reading at `main.py`."""

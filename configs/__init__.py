"""The packaged configs. `--config=NAME` finds NAME.py here."""

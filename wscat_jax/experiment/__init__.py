"""One run from its data to its report, its work directory, and sweeps of runs."""

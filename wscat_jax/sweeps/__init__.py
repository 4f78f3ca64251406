"""Trains many runs at once, and tabulates and compares finished ones.

A sweep's configs come from `variations` and `named_sweeps`. `runner` trains each of them for each
seed, and `summary_files` writes the files that sum the sweep up. `evaluation` attacks all of its
runs again.

`grouping` reads finished runs, and gathers the seeds of each config. `tables` gives their means,
above the figures of the `paper`. `differences` compares two groups on their `shared_images`, and
`comparison` presents the result, with the help of `group_plots` and `side_by_side`.
"""

"""Many runs: grids of keys, groups of seeds, their differences, tables, pages and plots."""

"""Turns image files, arrays and published data sets into the examples of a run.

`prepared.prepare` is the entrance. It calls on these modules:

- `sources` loads a `Dataset` from a folder, an `.npz` file or tensorflow-datasets (`catalog`).
- For a folder, `layout` lists the files in a `manifest`, `labeling` adds the labels of a table or
  of an earlier run, and `folders` decodes the images into the `cache`.
- `copies` finds the rows that show the same image, by `hashes` and by `near_copies`.
- `splits` chooses the rows for training, validation and testing, and keeps copies apart.

`augment` and `randaugment` hold the random changes that training makes to images.
"""

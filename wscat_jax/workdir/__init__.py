"""What a run stores: the paths of its files, how they are read, and their earlier formats."""

"""The page that ``check --html`` writes: one file, without scripts or links to anything else."""

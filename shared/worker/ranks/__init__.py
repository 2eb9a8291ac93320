"""A worker's processes, one for each device: what each builds, and how rank 0 leads the others."""

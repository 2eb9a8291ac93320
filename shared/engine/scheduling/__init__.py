"""Which sequences run, and what each step computes. Plain integers: no torch and no I/O."""

"""How experts' matrices lie in memory, one format a module. Every device has the same layouts."""

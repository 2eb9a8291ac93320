"""LoRA adapters: their files, their names across the fleet, and their weights in a worker."""

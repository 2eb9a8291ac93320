"""Loading and unloading LoRA adapters for the whole fleet."""

"""LoRA adapters: their files, their names across the fleet, and their weights in a worker.

A *slot* is room on the device for one adapter. A *target* is a matrix that an adapter may change. A *shard* is what one
tensor-parallel rank holds of an adapter, and a *locator* says where one target's A and B lie in a shard.
"""

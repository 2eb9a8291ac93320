"""Which format each of a checkpoint's matrices has. Nothing here needs torch; weights/ reads and runs the formats."""

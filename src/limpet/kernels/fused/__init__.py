"""Float32 CPU kernels for the ops, and the tape that records and replays them."""

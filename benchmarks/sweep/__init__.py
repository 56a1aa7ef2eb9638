"""`check` on every architecture of mcore-bridge, full and LoRA, on each axis."""

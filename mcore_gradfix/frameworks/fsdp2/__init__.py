"""torch's FSDP2. Each module here imports torch."""

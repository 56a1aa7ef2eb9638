"""Faults in megatron-core."""

# Earlier releases have other configs and process groups, on which our hooks would crash.
OLDEST = "0.16"

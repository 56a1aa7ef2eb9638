"""The releases of megatron-core that we know."""

# Earlier releases have other configs and process groups, on which our hooks would crash.
OLDEST_MEGATRON = "0.16"

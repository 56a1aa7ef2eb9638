"""The releases of megatron-core that we know."""

from ...patching import Releases

# Earlier releases have other configs and process groups, on which our hooks would crash.
OLDEST_MEGATRON = "0.16"
EVERY_MEGATRON = Releases("0.16.0", "0.21.0")

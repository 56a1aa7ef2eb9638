# It imports mcore-bridge, which rewrites parts of megatron-core, and so runs only when named.
collect_ignore = ["matrix"]

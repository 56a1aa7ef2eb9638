"""For ms-swift's `--external_plugins`. `mcore-gradfix plugin-path` prints where this file is."""

from mcore_gradfix.launch.switch import apply_or_exit

apply_or_exit(if_unset=True)

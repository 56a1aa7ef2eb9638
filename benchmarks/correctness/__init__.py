"""Each patch's gradients and norm against one rank, off and on, on every pinned stack."""

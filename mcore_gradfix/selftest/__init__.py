"""`mcore-gradfix selftest`: the catalogue's cases on the installed stack and this machine."""

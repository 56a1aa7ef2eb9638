"""`check -- COMMAND` on ms-swift jobs that cover every pair of settings."""

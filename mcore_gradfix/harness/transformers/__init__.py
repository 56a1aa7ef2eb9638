"""What the rigs and `check` share about models of transformers."""

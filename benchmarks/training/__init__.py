"""What the faults do to a few hundred steps of fine-tuning on real text."""

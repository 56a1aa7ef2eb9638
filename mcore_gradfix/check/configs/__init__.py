"""From what the user hands over to a tiny Hugging Face config."""

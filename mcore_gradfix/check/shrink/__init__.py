"""Small copies of a model's config, a layout and a tokenizer, which run the same code."""

"""What `record` and `diff` cost, and what they find beside other tools."""

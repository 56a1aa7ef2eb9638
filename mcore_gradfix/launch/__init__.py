"""Ways to reach every rank of a script that the user does not own."""

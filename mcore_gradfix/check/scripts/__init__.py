"""Run a user's own script on our ranks, whatever it trains with."""

"""Run the suites of `mcore_gradfix/rigs/suites.py`, and show that table in the docs."""

"""The catalogue of cases, and the tiny models and closed forms that they run."""

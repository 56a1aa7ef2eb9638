"""What the user hands over, each kind read in one place. Only `model_class` needs a framework."""

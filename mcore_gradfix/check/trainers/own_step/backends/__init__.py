"""What builds the model of a check. `architecture.Backend` says what each module here has."""

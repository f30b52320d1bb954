"""Which sample fills which slot of which step, and the loaders that deliver it."""

"""What happens around the step. Every rank builds and runs the same handlers."""

"""The loader, the step, and validation."""

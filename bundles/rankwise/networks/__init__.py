"""Building networks from a plan, and loading weights into them."""

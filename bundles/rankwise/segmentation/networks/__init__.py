"""Networks, their outputs, and loading weights into them."""

"""Networks and their faster kernels, and loading weights into them."""

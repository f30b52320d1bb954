"""Self-supervised pre-training. Only its bundle imports this."""

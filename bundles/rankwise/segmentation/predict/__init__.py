"""A trained model: from a case's files to the network, and back."""

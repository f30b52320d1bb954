"""Options and their schemas, and what the config parser can tell about them."""

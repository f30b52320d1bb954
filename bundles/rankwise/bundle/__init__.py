"""The edge: options, MONAI's config parser, and the life of one command. No other folder knows of the parser."""

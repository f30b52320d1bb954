"""What the bundles' recipes add to the core's trainer and evaluator."""

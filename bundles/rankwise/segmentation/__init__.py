"""From a folder of labelled scans to a plan, a model, masks and scores. One user of the core."""

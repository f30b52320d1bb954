"""The optimiser step and the prediction of one case."""

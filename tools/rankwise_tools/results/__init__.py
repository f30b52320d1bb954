"""Scoring masks, and comparing runs."""

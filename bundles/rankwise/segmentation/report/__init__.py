"""Scores, diagnosis and pages: the files that a run leaves for people."""

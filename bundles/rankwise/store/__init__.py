"""Entries and notes on disk, and their keys: what the survey of the data and the cache are both kept in."""

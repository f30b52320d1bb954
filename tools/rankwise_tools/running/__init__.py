"""Starting jobs, and finding out how to."""

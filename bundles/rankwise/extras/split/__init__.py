"""`ranks_per_patch`: one patch as slabs on several ranks. Only a run with that option comes here."""

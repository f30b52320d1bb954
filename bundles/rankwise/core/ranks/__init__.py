"""The processes of a job: who we are, what we may use, and how we start, stop and fail."""

"""The transforms of the three stages: cached, per patch and on the device."""

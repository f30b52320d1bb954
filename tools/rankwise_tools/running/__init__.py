"""Commands that start jobs, or try the machine that they will run on."""

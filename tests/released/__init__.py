"""What commits 37923a1 and 4877515 made. `make.py` writes it; no archive is edited by hand."""

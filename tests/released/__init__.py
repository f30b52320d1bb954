"""What commit 37923a1 made, for the tests of compatibility. `make.py` writes it; nothing here is edited by hand."""

"""Each cause has one file, which ends in its `CAUSE` record. `causes/catalog.py` puts them in order."""

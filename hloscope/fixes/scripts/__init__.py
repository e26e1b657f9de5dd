"""`shrink` for every step of an unmodified script, and the dry run that plans them."""

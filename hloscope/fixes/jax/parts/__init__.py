"""Which ops can work on one part of an axis at a time, and the loops that make them do so."""

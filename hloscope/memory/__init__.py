"""This layer builds the compiled timeline and replays it with edits. It does no I/O."""

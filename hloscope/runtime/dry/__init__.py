"""What a dry run needs inside the script's process: arrays that take no memory, and the guard of the user's files."""

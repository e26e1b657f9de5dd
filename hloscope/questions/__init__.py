"""What is built on findings."""

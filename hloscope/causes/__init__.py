"""This layer turns a timeline into findings. Each cause is one record, in a file of its own under `known/`."""

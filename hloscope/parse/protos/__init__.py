"""XLA's protos, printed as the text of a dump, so that one set of readers and checks serves both forms."""

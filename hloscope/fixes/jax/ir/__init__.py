"""A traced function in a form that is easy to rewrite, and the ways from a jaxpr to it and back."""

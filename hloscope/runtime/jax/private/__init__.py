"""Every private name of JAX and jaxlib that hloscope uses, apart from the agent's and those of `repro.py`.

Any release of JAX may move one of them. So each is looked up only when it is needed, and a name that is gone becomes an
error that says which feature is lost.
"""

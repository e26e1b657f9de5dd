"""`python -m hloscope`."""

from hloscope.cli.main import entry

if __name__ == "__main__":
    entry()

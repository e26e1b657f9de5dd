"""The package's exceptions. Only the command line turns them into messages and exit statuses."""


class HloscopeError(Exception):
    """Bad input or usage. The message names the cause and the next step."""


class FormatError(HloscopeError):
    """Text is cut short, corrupt or of another kind than expected."""


class MissingDependencyError(HloscopeError):
    """An optional package is needed and not installed."""

    def __init__(self, purpose: str, package: str) -> None:
        super().__init__(purpose, package)

    def __str__(self) -> str:
        purpose, package = self.args
        return f"{purpose} needs a package that is not installed. Install it with: pip install {package}"

"""The one error that a check raises."""


class CheckError(Exception):
    """The model could not be judged. The message names the cause."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message, details)
        self.message = message
        self.details = details
        """The traceback, if a rank crashed."""

    def __str__(self) -> str:
        return self.message


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class UnreadableConfig(CheckError):
    """By the installed libraries, which may be why."""

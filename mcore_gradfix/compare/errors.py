"""The error of a comparison that would mean nothing."""


class CannotJudge(Exception):
    """The reference is no use. The message is for the user."""

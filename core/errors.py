"""Errors that reach the user as one message, without a traceback."""


class OpledgerError(Exception):
    """The work could not be done."""

    exit_status = 1


class InputError(OpledgerError):
    """Wrong usage or unreadable input."""

    exit_status = 2


class InvalidCase(InputError):
    """A case's shapes, dtypes or attributes are not ones that its kernel accepts."""

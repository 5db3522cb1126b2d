"""Failures that a user can mend. They are shown as one message, never as a traceback."""


class HeadroomError(Exception):
    """The root of the tree."""


class InvalidError(HeadroomError):
    """A file, request or resource is wrong."""


class NotFoundError(HeadroomError):
    """No such Service, backend or session."""


class ConflictError(HeadroomError):
    """The request is sound, but clashes with what is being served."""


class NoRoomError(HeadroomError):
    """No backend can take a session, or a table is at its stated limit."""


class HostError(HeadroomError):
    """This host lacks something. The message says what to do."""

"""The errors that deformkit raises on purpose."""


class DeformkitError(Exception):
    """A failure whose message is meant for the user."""


class CheckFailed(DeformkitError):
    """A result was wrong, and so was not handed over. The command line exits with status 1."""


class InputError(DeformkitError, ValueError):
    """A file, tensor or argument is wrong. The command line exits with status 2."""


class TooLarge(InputError):
    """A shape is past a limit on memory."""


class MachineError(DeformkitError, RuntimeError):
    """This machine lacks something, or its GPU failed. The command line exits with status 3."""

"""The errors that fitcheck raises. A model that does not fit is a result, not an error."""


class FitcheckError(Exception):
    """The request could not be carried out. The message is one line, written for the user."""


class BadInputError(FitcheckError):
    """A file, flag or value is unusable."""


class EngineCrashError(FitcheckError):
    """llama.cpp aborted or hung."""

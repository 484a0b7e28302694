"""Every error that Firesteel raises on purpose. Engines store the codes, so they never change."""


class Error(Exception):
    """The base of every error that Firesteel raises on purpose."""

    code = 1


class FileError(Error):
    """A file is missing, or cannot be read or written."""

    code = 2


class ModelError(Error):
    """The model is damaged, or breaks a rule of its format."""

    code = 3


class UnsupportedError(Error):
    """The model is valid, but uses an operator, type or attribute that Firesteel lacks."""

    code = 4


class InputError(Error):
    """An input is missing, unknown or of the wrong type."""

    code = 5


class ShapeError(Error):
    """A rank or a size breaks a rule of the model."""

    code = 6


class DataError(Error):
    """A value cannot be used: an index is out of range, or an integer is divided by zero."""

    code = 7


class EngineFileError(Error):
    """The file is not an engine, is damaged, or comes from a newer release."""

    code = 8


class TargetError(Error):
    """The target is unknown, or this machine cannot run the engine's code."""

    code = 9


class OptionError(Error):
    """An option or argument has a value that is not allowed."""

    code = 10


class KernelError(Error):
    """A kernel breaks a rule of the kernel language."""

    code = 11


class OutOfMemoryError(Error):
    """A run needs more memory than it can get."""

    code = 12


class CancelledError(Error):
    """The run was cancelled."""

    code = 13


class DeviceError(Error):
    """A device or its driver is missing, or has failed."""

    code = 14


class HostOperatorError(Error):
    """An operator that runs in Python, or off its GPU, is missing, refused or has failed."""

    code = 15


class LimitError(Error):
    """The job is past one of Firesteel's stated limits."""

    code = 16


class CompilerError(Error):
    """A stage of the compiler broke its own rules. This is a bug in Firesteel."""

    code = 17


class MissingExtraError(Error):
    """An optional package is not installed."""

    code = 18


BY_CODE = {Error.code: Error} | {kind.code: kind for kind in Error.__subclasses__()}

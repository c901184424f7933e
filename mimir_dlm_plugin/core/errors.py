"""User-facing errors. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable


class AuditError(Exception):
    """An error that aborts the job. The message states the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


class UnknownKeyError(AuditError, KeyError):
    """A run has no result with the requested key."""

    __str__ = AuditError.__str__


class DamagedFileError(AuditError):
    """A stored file cannot be parsed."""


class GateError(AuditError):
    """The run finished but failed a `fail_above` gate. `run` contains its results."""

    def __init__(self, message: str, run: object = None) -> None:
        super().__init__(message)
        self.run = run


class OutputDirectoryConflictError(AuditError):
    """The output directory contains results for a different model, different texts or different settings."""

    def __init__(
        self,
        reason: str,
        directory: object = "The output directory",
        remedy: str = "Pass another --out, or remove this directory.",
    ) -> None:
        self.reason, self.remedy = reason, remedy
        self.cause = f"{directory} was not modified: {reason}."
        super().__init__(f"{self.cause} {remedy}")


def is_printable_name(name: str) -> bool:
    """Return whether a column or field name has the form of an identifier. Any other name may be private text."""
    return re.fullmatch(r"[A-Za-z][A-Za-z_.-]{0,39}\d{0,2}", name) is not None


def redact_credentials(message: str) -> str:
    return re.sub(r"\b(hf_|sk-)[\w-]{8,}|(?<=://)[^/\s@]+(?=@)", "[redacted]", message)


def format_unknown_arguments(arguments: Iterable[str]) -> str:
    """Join the flag names and omit the values, which may be credentials or private text."""
    return " ".join(
        argument.partition("=")[0] if re.match(r"--?[A-Za-z][\w.-]*(=|$)", argument) else "..."
        for argument in arguments
    )


def format_choices(name: str, choices: Iterable[str]) -> str:
    """Return the suffix of an unknown-name error: the closest match to `name`, then all `choices`."""
    sorted_choices = sorted(choices)
    matches = difflib.get_close_matches(name, sorted_choices, n=1)
    suggestion = f"Did you mean {matches[0]!r}? " if matches else ""
    return f"{suggestion}Choices: {', '.join(sorted_choices) or 'none'}."


def summarize_exception(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__

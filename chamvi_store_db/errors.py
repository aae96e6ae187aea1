"""The errors that the store raises itself. Failures of the backend stay SQLAlchemy's own."""

from typing import ClassVar, Protocol


class ChamviError(Exception):
    """The base of every refusal. Its text names ids, fields and limits, never stored content."""

    code: ClassVar[str] = "chamvi_error"


class ValidationError(ChamviError, ValueError):
    """Bad input. `field` is the argument, or the path inside it, that is at fault."""

    code = "validation_error"

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class SchemaError(ChamviError):
    """The database is not migrated, or is not ours."""

    code = "schema_error"


class InvalidRunStateError(ChamviError):
    """A guard failed: the run or conversation is not in the state that the call needs."""

    code = "invalid_run_state"

    def __init__(self, message: str, *, run_id: str | None = None) -> None:
        super().__init__(message)
        self.run_id = run_id


class NotFoundError(ChamviError, LookupError):
    """The base of the three errors for something that is not stored."""

    code = "not_found"


class RunNotFoundError(NotFoundError):
    code = "run_not_found"

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"run {quoted(self.run_id)} was not found"


class ArtifactNotFoundError(NotFoundError):
    code = "artifact_not_found"

    def __init__(self, artifact_id: str) -> None:
        super().__init__(artifact_id)
        self.artifact_id = artifact_id

    def __str__(self) -> str:
        return f"artifact {quoted(self.artifact_id)} was not found"


class RepositoryNotFoundError(NotFoundError):
    """An `*_or_fail` query had no result.

    `ids` holds what was looked up. It stays out of the text, since keys often carry users' data.
    """

    code = "repository_not_found"

    def __init__(self, resource: str, **ids: object) -> None:
        super().__init__(resource)
        self.resource = resource
        self.ids = ids

    def __str__(self) -> str:
        return f"nothing was found in {self.resource}"


class _RunError(Protocol):
    """A `RunError`, which lies in a layer above this one."""

    @property
    def code(self) -> str: ...

    @property
    def message(self) -> str: ...


class StepError(ChamviError):
    """A step has failed, now or on an earlier attempt. `error` is the `RunError` that is stored with it."""

    code = "step_error"

    def __init__(self, name: str, error: _RunError) -> None:
        super().__init__(name, error)
        self.name = name
        self.error = error
        self.final = False
        """Whether every replay will raise it again, without calling the step's function."""

    def __str__(self) -> str:
        return f"step {quoted(self.name)} failed with {self.error.code}"


class FatalError(ChamviError):
    """Raise it in an agent or a step to fail the run at once, with no further attempt."""

    code = "fatal_error"


class JobStopped(BaseException):
    """The run is leaving this worker, as at a pause or a cancel. Let it pass, like a `CancelledError`."""


def quoted(identifier: object) -> str:
    """An id as it appears in a message: escaped, and no longer than an id can be."""
    return repr(identifier[:255]) if isinstance(identifier, str) else f"<{type(identifier).__name__}>"


def invalid(field: str, problem: str) -> ValidationError:
    return ValidationError(f"{field} {problem}", field=field)

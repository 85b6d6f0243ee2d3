"""Failures that a user can act on. Each message names the cause and, where there is one, the remedy."""


class MusterError(Exception):
    """Base of every error that muster raises on purpose. The command line prints it without a traceback."""

    exit_status = 1


class ConfigError(MusterError):
    """A flag, an argument or a file is wrong."""

    exit_status = 2


class ModelError(ConfigError):
    """The model is unknown, unsupported, or its files are missing or damaged."""


class PlanError(ConfigError):
    """The layout does not fit the model or the hardware."""


class ClusterError(MusterError):
    """The cluster cannot be reached, fails a check, or does not grant what the plan needs."""


class DeploymentError(MusterError):
    """The ranks failed to start, or failed and could not be recovered."""


class RequestError(MusterError):
    """One request was refused or failed; `status` is the HTTP status that says so."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.retry_after_s = retry_after_s  # of a 429 or a 503

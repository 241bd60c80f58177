"""The classification of storage errors, and the policy for retrying them."""

import errno
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self, TypeVar

from offsweep.core.errors import PATH_ERRORS, InputError, StorageError

RETRY_TIMEOUT_ENV_VAR = "OFFSWEEP_STORE_PATIENCE"
DEFAULT_TIMEOUT_SECONDS = 300
WARNING_INTERVAL_SECONDS = 30

Result = TypeVar("Result")


class ErrorCause(Enum):
    """The category of a storage error, which determines whether it is retried."""

    PERMANENT = auto()
    """A read-only file system or an invalid path."""
    ACCESS = auto()
    """S3 rejects the credentials, the region or the bucket name."""
    CAPACITY = auto()
    """A disk or a quota is full."""
    TRANSIENT = auto()
    """Any other error, such as a lost connection."""


COMMAND_RETRY_CAUSES = frozenset({ErrorCause.TRANSIENT})
"""Retried outside a running sweep, as by `status` or `report`, where an error loses no work."""
SWEEP_RETRY_CAUSES = frozenset({ErrorCause.TRANSIENT, ErrorCause.CAPACITY, ErrorCause.ACCESS})
"""Retried by a running sweep: space may be freed, and temporary credentials may be renewed."""

_CAUSE_BY_ERRNO = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT], ErrorCause.CAPACITY),
    **dict.fromkeys(
        [errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.EFBIG, errno.ENOTSUP],
        ErrorCause.PERMANENT,
    ),
}
# pyarrow sets no errno on these errors. The message has the S3 error's name if the AWS SDK
# recognises it, or else the HTTP status. The first match applies, so QuotaExceeded, whose status
# is 403, must precede the pattern for that status.
_CAUSE_BY_MESSAGE_PATTERN = {
    r"^Cannot open for reading: .* is a directory$": ErrorCause.PERMANENT,
    r"AWS Error UNKNOWN \(HTTP status 507\)|ExceptionName: QuotaExceeded": ErrorCause.CAPACITY,
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH)": ErrorCause.ACCESS,
    r"AWS Error UNKNOWN \(HTTP status (301|401|403)\)": ErrorCause.ACCESS,
    r"ExceptionName: (ExpiredToken|InvalidToken)": ErrorCause.ACCESS,
    r"AWS Error NO_SUCH_BUCKET|^Bucket '.*' not found": ErrorCause.ACCESS,
}

_warning_lock = threading.Lock()
_next_warning_time = 0.0


@dataclass(frozen=True)
class RetryPolicy:
    """Which storage errors are retried, and for how long."""

    timeout_seconds: float
    retried_causes: frozenset[ErrorCause]

    @classmethod
    def from_environment(cls, retried_causes: frozenset[ErrorCause] = COMMAND_RETRY_CAUSES) -> Self:
        """Return a policy with the timeout in OFFSWEEP_STORE_PATIENCE, or else the default.

        Raises:
            InputError: The variable is not a non-negative number.
        """
        timeout_text = os.environ.get(RETRY_TIMEOUT_ENV_VAR, str(DEFAULT_TIMEOUT_SECONDS))
        with suppress(ValueError):
            timeout_seconds = float(timeout_text)
            if timeout_seconds >= 0:
                return cls(timeout_seconds, retried_causes)
        raise InputError(
            f"{RETRY_TIMEOUT_ENV_VAR} is {timeout_text!r}, but should be 0 or more seconds"
        )

    def with_timeout(self, max_seconds: float) -> Self:
        """Return a copy whose timeout is at most `max_seconds`."""
        return replace(self, timeout_seconds=min(max_seconds, self.timeout_seconds))

    def call_with_retries(
        self, operation: Callable[[], Result], get_uri: Callable[[], str]
    ) -> Result:
        """Return the result of `operation`, retrying it on errors with one of `retried_causes`.

        `get_uri` returns the URI for error messages. PATH_ERRORS, such as FileNotFoundError,
        propagate unchanged.

        Raises:
            StorageError: Any other OSError that is not retried, or persists until the timeout.
        """
        try:
            return operation()
        except PATH_ERRORS:
            raise
        except OSError as error:
            if self.timeout_seconds == 0 or not self._should_retry(error):
                raise StorageError(f"{get_uri()}: {error}") from None
        return self._retry_until_timeout(operation, get_uri())

    def print_retry_warning(self, error_message: str) -> None:
        """Print a warning on standard error, at most once per WARNING_INTERVAL_SECONDS."""
        global _next_warning_time
        with _warning_lock:
            if time.monotonic() < _next_warning_time:
                return
            _next_warning_time = time.monotonic() + WARNING_INTERVAL_SECONDS
        warning = f"Storage error, retrying for up to {self.timeout_seconds:g} s: {error_message}"
        with suppress(OSError):  # standard error may be a file on the disk that is full
            print(warning, file=sys.stderr, flush=True)

    def _retry_until_timeout(self, operation: Callable[[], Result], uri: str) -> Result:
        import tenacity  # slow to import, and seldom needed

        def warn_before_sleep(retry_state: tenacity.RetryCallState) -> None:
            assert retry_state.outcome
            self.print_retry_warning(f"{uri}: {retry_state.outcome.exception()}")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._should_retry),
            stop=tenacity.stop_before_delay(self.timeout_seconds),
            wait=tenacity.wait_random_exponential(
                multiplier=0.1, max=min(5, self.timeout_seconds / 4)
            ),
            before_sleep=warn_before_sleep,
        )
        try:
            return retrying(operation)
        except tenacity.RetryError as error:
            last_error = error.last_attempt.exception()
            raise StorageError(
                f"{uri} kept failing for {self.timeout_seconds:g} s: {last_error}"
            ) from None
        except PATH_ERRORS:
            raise
        except OSError as error:
            raise StorageError(f"{uri}: {error}") from None

    def _should_retry(self, error: BaseException) -> bool:
        return isinstance(error, OSError) and classify_error(error) in self.retried_causes


def classify_error(error: OSError) -> ErrorCause:
    """Return the cause of `error`, from its type, its errno or its message."""
    if isinstance(error, PATH_ERRORS):
        return ErrorCause.PERMANENT
    if error.errno:
        return _CAUSE_BY_ERRNO.get(error.errno, ErrorCause.TRANSIENT)
    for pattern, cause in _CAUSE_BY_MESSAGE_PATTERN.items():
        if re.search(pattern, str(error)):
            return cause
    return ErrorCause.TRANSIENT

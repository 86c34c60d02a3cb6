"""Makes requests to the Hugging Face Hub: retries temporary failures, and turns the rest into errors with a remedy.

Rate limits, server errors and dropped connections are retried for `RETRY_SECONDS`, and waits that the server asks for
come on top. A host that cannot be reached is not retried, so that a machine with no network fails quickly.
"""

import contextlib
import email.utils
import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from fastloader.errors import AccessError, BadValueError, FastloaderError, MissingFileError, StorageError

RETRY_SECONDS = 30.0  # no attempt starts later than this after the first failure
MAX_REQUESTED_SECONDS = 900.0  # in all, for one request. The Hub counts requests in windows of five minutes.
_FIRST_WAIT_SECONDS = 0.5
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"

# Errors are matched by class name, because huggingface_hub uses requests, httpx or httpx2, depending on its version.
_DROPPED = {
    *("ReadError", "ReadTimeout", "RemoteProtocolError", "WriteError", "WriteTimeout"),
    *("ChunkedEncodingError", "IncompleteRead", "ReadTimeoutError", "RemoteDisconnected", "ConnectionResetError"),
}
_UNREACHABLE = {"ConnectError", "ConnectTimeout", "NewConnectionError", "OfflineModeIsEnabled", "ProxyError"}

_T = TypeVar("_T")
_retrying = ContextVar("retrying", default=False)


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits `repository@revision`. The revision is None if there is no `@`."""
    repository, at, revision = name.partition("@")
    if at and not {"", ".", ".."}.isdisjoint(revision.split("/")):
        raise BadValueError(f"{name!r} has no valid revision after '@'. Name a branch, tag or commit, or remove '@'.")
    return repository, revision or None


def _chain(error: BaseException) -> list[BaseException]:
    """Returns the error and those that led to it. The libraries often wrap the one that says what happened."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}


def _response(error: BaseException) -> Any:
    return next((found for link in _chain(error) if (found := getattr(link, "response", None)) is not None), None)


def _is_temporary_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _is_temporary(error: BaseException) -> bool:
    if (response := _response(error)) is not None and _is_temporary_status(response.status_code):
        return True
    # The client reports a download that ends early with no HTTP error as a plain OSError.
    return bool(_class_names(error) & _DROPPED) or str(error).startswith("Consistency check failed")


def _requested_wait(error: BaseException) -> float:
    """Returns the seconds that the server asked us to wait, or 0."""
    headers = getattr(_response(error), "headers", {})
    if (value := headers.get("Retry-After", "").strip()).isdecimal():
        return float(value)
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    # The Hub's rate limiter sends the remaining requests and the seconds until its window resets.
    used_up = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(used_up[1]) if used_up else 0.0


def _raise_if_temporary(response: Any) -> None:
    if _retrying.get() and _is_temporary_status(response.status_code):
        response.raise_for_status()


def _attempt(request: Callable[[], _T]) -> _T:
    from huggingface_hub import get_session

    # From version 1, the client retries some requests itself and sleeps for as long as the server asks, with no limit.
    # The hook raises before it can. It does nothing to requests made outside this function.
    hooks = getattr(get_session(), "event_hooks", None)
    if hooks is not None and _raise_if_temporary not in hooks["response"]:
        hooks["response"].append(_raise_if_temporary)
    token = _retrying.set(True)
    try:
        return request()
    finally:
        _retrying.reset(token)


def with_retries(request: Callable[[], _T]) -> _T:
    """Calls `request`, which uses huggingface_hub, until it succeeds, fails permanently or runs out of time."""
    deadline, backoff, granted = None, _FIRST_WAIT_SECONDS, 0.0
    while True:
        try:
            return _attempt(request)
        except Exception as error:
            if not _is_temporary(error):
                raise
            deadline = deadline or time.monotonic() + RETRY_SECONDS
            requested, left = _requested_wait(error), deadline - time.monotonic()
            if left <= 0 or (granted := granted + requested) > MAX_REQUESTED_SECONDS:
                raise
        if requested >= 1:
            deadline += requested
            logging.getLogger("fastloader").warning(
                "Waiting %.0f seconds, as Hugging Face asks. For a higher rate limit, %s.", requested, _LOG_IN
            )
        # The jitter keeps workers from retrying together. SystemRandom leaves the user's seeded generator alone.
        time.sleep(max(requested, min(left, backoff * random.SystemRandom().uniform(0.5, 1))))
        backoff *= 2


def _explain(
    error: Exception, action: str, repository: str, revision: str | None, offline: str, otherwise: str
) -> StorageError:
    from huggingface_hub.constants import ENDPOINT

    names, status = _class_names(error), getattr(_response(error), "status_code", None)
    reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    page = f"{ENDPOINT}/{repository}"
    if _is_temporary(error):
        cause = f"HTTP {status}" if status and _is_temporary_status(status) else reason
        when = f"in {wait:.0f} seconds, as it asks" if (wait := _requested_wait(error)) >= 1 else "later"
        limit = f" For a higher rate limit, {_LOG_IN}." if status == 429 else ""
        return StorageError(f"{action}: Hugging Face is busy or failing ({cause}). Run it again {when}.{limit}")
    if "RevisionNotFoundError" in names:
        return MissingFileError(
            f"{action}: the revision {revision or 'main'!r} does not exist. "
            f"After '@', name a branch, tag or commit of {page}."
        )
    if "GatedRepoError" in names:
        return AccessError(f"{action}: the repository is gated. Accept its terms at {page}, then {_LOG_IN}.")
    if "RepositoryNotFoundError" in names:  # the Hub does not reveal whether a private repository exists
        return MissingFileError(
            f"{action}: the repository does not exist, or is private or gated. Check the name. "
            f"If it is right, accept any terms at {page}, then {_LOG_IN}."
        )
    if status in (401, 403):
        return AccessError(
            f"{action}: access was refused (HTTP {status}). Accept any terms at {page}, then {_LOG_IN}, "
            "with a valid token that may read the repository."
        )
    if "HFValidationError" in names:
        return MissingFileError(f"{action}: {reason}. Check the name, which should be owner/name or an existing path.")
    return StorageError(f"{action}: {reason}. {offline if names & _UNREACHABLE else otherwise}")


@contextlib.contextmanager
def hub_errors(action: str, repository: str, revision: str | None, *, offline: str, otherwise: str) -> Iterator[None]:
    """Turns an error of `huggingface_hub` or `datasets` into ours, which gives `action`, the cause and a remedy.

    `repository` is the path of its page, such as `datasets/owner/name`. `offline` is the remedy if there is no network,
    and `otherwise` the remedy if the cause is not recognised.
    """
    try:
        yield
    except FastloaderError:
        raise
    except Exception as error:  # the libraries' error types depend on their versions and on the HTTP library
        raise _explain(error, action, repository, revision, offline, otherwise) from error

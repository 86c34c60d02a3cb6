"""Says what an error of obstore means: by the store's error code if there is one, and otherwise by the status.

obstore's messages quote the server's reply and the signed URL, and either can hold credentials. So no error here
repeats or chains one. Only a status, an error code, a region, a key or a known phrase is taken from it.
"""

import re
import time
from collections.abc import Callable

from fastloader.errors import AccessError, ChangedError, MissingFileError, OutageError, StorageError


class CredentialsError(AccessError):
    """The credentials are missing or invalid, so no request can succeed."""


class NoRangesError(StorageError):
    """The server sends this object only as a whole."""


class BadKeyError(StorageError):
    """A listing holds a key that obstore cannot represent."""


class CutError(OutageError):
    """A reply's body ended early. obstore retries that only for an object with an ETag."""


_STATUS = re.compile(r"status code: ([345]\d\d)((?: [A-Z][a-z]+)*)")
_CODE = re.compile(r'(?:<Code>|"error": *"|\(code: )([A-Za-z_.]{1,60})[<")]')
_CAUSES = re.compile(
    "too many open files|connection refused|connection reset|timed ?out|dns error|certificate|redirect without location"
    "|non-partial response|range request not supported|(?:content-length|etag) header missing"
    "|error decoding response body|incomplete ?(?:message|body)",
    re.IGNORECASE,
)
_REQUEST = re.compile(r"Error performing [A-Z]+ (https?://[^\s?]+)")
_ASKS_FOR_KEYS = re.compile(
    r"Error performing (token request|[A-Z]+ http://[^/\s]+/(latest/(api/token|meta-data/iam)|v[12]/credentials))"
)
_NAMES = re.compile(r'https?://\S+|(?:path|href): ".*|at location .*? not found| for path .*?: ')
_BAD_KEY = re.compile(r'Path "(.*?)"(?: contained empty path segment|: Encountered illegal)', re.DOTALL)

_DENIED = "Access to {url} was denied ({reason})"
_BY_CODE: dict[str, tuple[type[StorageError], str]] = {
    "ExpiredToken|ExpiredTokenException|TokenRefreshRequired": (
        CredentialsError,
        f"{_DENIED}: the credentials have expired. Renew them. For S3, the storage option `profile` renews them "
        "during a run.",
    ),
    "invalid_grant|invalid_rapt": (
        CredentialsError,
        f"{_DENIED}: the login has expired or was revoked. Log in again, for Google with `gcloud auth "
        "application-default login`.",
    ),
    "Invalid(AccessKeyId|Token|IdentityToken|Security|AuthenticationInfo)|SignatureDoesNotMatch|AuthenticationFailed"
    "|invalid_client": (
        CredentialsError,
        f"{_DENIED}: the store does not accept the credentials. Check the key, the secret and any token, in "
        "storage_options or the environment, and that they are for this endpoint.",
    ),
    "RequestTimeTooSkewed": (CredentialsError, f"{_DENIED}: this machine's clock is wrong. Set it."),
    r"KMS\..*": (CredentialsError, f"{_DENIED}: its encryption key cannot be used. Check the key and its policy."),
    "InvalidObjectState|BlobArchived": (StorageError, "{url} is archived ({reason}). Restore it first."),
    "NoSuchBucket|ContainerNotFound": (
        MissingFileError,
        "The bucket of {url} does not exist ({reason}). Check its name and the endpoint.",
    ),
    "UserProjectMissing": (
        StorageError,
        "The bucket of {url} bills its readers ({reason}). Name your project in the header x-goog-user-project, "
        "with the client option default_headers.",
    ),
    "QuotaExceeded|XMinioStorageFull": (StorageError, "The store of {url} is full ({reason}). Free some space."),
}


def replaced(url: object) -> StorageError:
    return ChangedError(f"{url} was replaced or changed after it was opened. Open the corpus again.")


def _outage(message: str, kind: type[OutageError] = OutageError) -> OutageError:
    failure = kind(message)
    failure.time = time.monotonic()
    return failure


def explain(url: object, error: BaseException, writing: bool, region_at: Callable[[str], str | None]) -> StorageError:
    """Returns our error for one of obstore's. `region_at(address)` asks a server for its bucket's region."""
    text, kind = str(error), type(error).__name__
    status, code, request = _STATUS.search(text), _CODE.search(text), _REQUEST.search(text)
    cause = found[0].lower() if (found := _CAUSES.search(_NAMES.sub("", text))) and not status else ""
    number, name = int(status[1]) if status else 0, code[1] if code else ""
    reason = ", ".join(filter(None, [status and status[1] + status[2], name])) or cause or kind
    is_refusal = 0 < number < 500 and number not in (408, 429) and name != "RequestTimeout"

    for codes, (ours, message) in _BY_CODE.items():
        if re.fullmatch(codes, name):
            return ours(message.format(url=url, reason=reason))
    if cause == "too many open files":
        return _outage(f"{url} cannot be reached: the process has too many open files. Raise `ulimit -n`.")
    if _ASKS_FOR_KEYS.search(text) and not str(url).startswith("http"):
        message = (
            f"No credentials for {url} could be obtained ({reason}): the machine has no role, or the service that "
            "issues tokens failed. Give keys in storage_options or the environment, profile=NAME for a profile in "
            "~/.aws (which needs boto3), or skip_signature=True for a public bucket."
        )
        return CredentialsError(message) if is_refusal else _outage(message)
    if key := _BAD_KEY.search(text):
        return BadKeyError(
            f"{url} cannot be listed, because of the key {key[1]!r}, which has '//', '.', '..' or a control character "
            "in its path. Rename or delete that object, or name each file."
        )
    if "redirect" in cause or name in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException"):
        stated = re.search(r"<Region>([\w-]{1,40})</Region>", text)
        if region := stated[1] if stated else request and region_at(request[1]):
            return StorageError(
                f"The bucket of {url} is in the region {region}. Pass storage_options={{'region': '{region}'}} "
                f"(--storage-option region={region}), and no endpoint of another region."
            )
        return StorageError(f"The request for {url} was refused ({reason}). Check the region and the endpoint.")
    if number == 404 or isinstance(error, FileNotFoundError):
        return MissingFileError(f"{url} does not exist ({reason}). Check the URL.")
    if number in (401, 403) or name == "AccessDenied" or kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return AccessError(
            f"{_DENIED.format(url=url, reason=reason)}. Check the credentials in storage_options or the "
            f"environment, and that they may {'write, delete, ' * writing}read and list this path."
        )
    if number in (412, 416) or kind == "PreconditionError":
        return replaced(url)
    if re.search("non-partial|range request|header missing", cause):
        problem = "does not state its size or version" if "missing" in cause else "ignores Range requests"
        return NoRangesError(f"The server of {url} {problem}. Download the file, or copy it to a bucket.")
    if cause == "certificate":
        return StorageError(
            f"The TLS certificate of {url} is not trusted. For a private authority, pass its PEM text as "
            "storage_options={'client_options': {'root_certificate': ...}}."
        )
    if is_refusal:
        return StorageError(f"The request for {url} was refused ({reason}). Check the URL and storage_options.")
    remedy = "The store is busy or failing, so" if number else "Check the network and the endpoint, then"
    return _outage(
        f"{url} could not be {'written' if writing else 'read'}, even with retries ({reason}). {remedy} try again.",
        CutError if cause and "Error performing" not in text else OutageError,
    )

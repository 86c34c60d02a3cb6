"""Gets keys and settings from an AWS profile, which obstore does not read. botocore does the work.

Storage options hold only the profile's name, so they can be pickled, and each process gets and renews its own keys.
"""

import os
from datetime import UTC, datetime, timedelta
from typing import Any

from fastloader.errors import require
from fastloader.io.remote.failures import CredentialsError

_renewable: dict[str, Any] = {}  # kept, so that a worker does not log in again for each task


class Profile:
    """A credential provider for obstore. With no name, it is the profile that `AWS_PROFILE` names."""

    refresh_threshold = timedelta(0)  # obstore reads this: it calls again when `expires_at` has passed

    def __init__(self, name: str | None) -> None:
        self._given, self._name = name, name or os.environ["AWS_PROFILE"]
        self._botocore = require("botocore.session", f"The AWS profile {self._name!r}", "boto3")
        self.failure: CredentialsError | None = None  # of the last call, since obstore passes on only its text
        self()

    def settings(self) -> dict[str, str | None]:
        """Returns the profile's region and its endpoint for S3."""
        session = self._botocore.Session(profile=self._given)
        config = session.get_scoped_config()
        service = session.full_config.get("services", {}).get(config.get("services"), {}).get("s3", {})
        endpoint = service.get("endpoint_url") or config.get("endpoint_url")
        ignored = session.get_config_variable("ignore_configured_endpoint_urls")
        return {"region": config.get("region"), "endpoint": None if ignored else endpoint}

    def __call__(self) -> dict[str, Any]:
        try:
            keys, self.failure = self._keys(), None
            return keys
        except Exception as error:  # its text may quote a credential process's output
            kind, reply = type(error).__name__, getattr(error, "response", None)
            reason = reply.get("Error", {}).get("Code", kind) if isinstance(reply, dict) else kind
        if kind == "ProfileNotFound":
            remedy = "Choose one that `aws configure list-profiles` shows, here and on every worker."
        elif "SSO" in kind or kind == "TokenRetrievalError":
            remedy = f"Run `aws sso login --profile {self._name}`."
        else:
            remedy = f"`aws sts get-caller-identity --profile {self._name}` shows why."
        self.failure = CredentialsError(f"The AWS profile {self._name!r} gave no credentials ({reason}). {remedy}")
        raise self.failure

    def _keys(self) -> dict[str, Any]:
        session = self._botocore.Session(profile=self._given)
        key = repr((self._given, self._name, session.get_scoped_config()))
        # Keys with no expiry are read again each time, since login tools rewrite them in the credentials file.
        if (credentials := _renewable.get(key) or session.get_credentials()) is None:
            raise require("botocore.exceptions", "A profile", "boto3").NoCredentialsError
        keys, seconds = credentials.get_frozen_credentials(), 60  # botocore renews keys with under 15 minutes left
        if hasattr(credentials, "refresh_needed"):
            _renewable[key], seconds = credentials, 1 if credentials.refresh_needed(2 * seconds) else seconds
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + timedelta(seconds=seconds),
        }

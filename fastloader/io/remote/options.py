"""Turns `storage_options` and the environment into the keywords of one obstore store."""

import logging
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from fastloader.errors import BadValueError, MissingPackageError
from fastloader.io.remote.profiles import Profile

STORES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore", "https": "HTTPStore", "http": "HTTPStore"}

# A silent connection is dropped and retried after 5 s, and a request is given up after 40 s of failures.
CLIENT_OPTIONS = {"read_timeout": timedelta(seconds=5), "timeout": timedelta(minutes=5)}
RETRY_CONFIG = {
    "max_retries": 100,
    "retry_timeout": timedelta(seconds=40),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=3), "base": 2},
}


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))}


def is_group(name: str) -> bool:
    """Whether a storage option holds the options of one scheme or bucket, as `s3` and `s3://bucket` do."""
    return name.partition("://")[0] in STORES


def _is_for_buckets(name: str) -> bool:
    import obstore.exceptions
    import obstore.store

    for scheme in "s3", "gs", "az":
        try:  # obstore lists its keywords nowhere. It checks them before it complains that no bucket is named.
            getattr(obstore.store, STORES[scheme])(config={name: ""})
        except obstore.exceptions.UnknownConfigurationKeyError:
            continue
        except obstore.exceptions.BaseError:
            pass
        return True
    return name in ("profile", "config", "credential_provider", "prefix")


def options_for(root: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that apply to `root`: the common ones, then its scheme's, then its own."""
    scheme = root.partition("://")[0]
    own = {k: v for k, v in options.items() if not (is_group(k) or (scheme.startswith("http") and _is_for_buckets(k)))}
    if scheme != "s3":
        own.pop("profile", None)
    for name in scheme, root, f"{root}/":
        if not isinstance(group := options.get(name, {}), Mapping):
            raise BadValueError(f"storage_options[{name!r}] is a {type(group).__name__}. Give a dict of options.")
        own |= group
    return {name: value for name, value in own.items() if value is not None}


def _wants_http(scheme: str, options: Mapping[str, Any]) -> bool:
    settings = {**environment(), **options, **(options.get("config") or {})}
    return scheme == "http" or any(
        (re.search("endpoint|base_url", name, re.I) and str(value).startswith("http://"))
        or (name.lower().endswith("allow_http") and str(value).lower() in ("true", "1"))
        for name, value in settings.items()
    )


def _check_values(scheme: str, options: Mapping[str, Any]) -> None:
    """Refuses a value that cannot go into a URL or a header, since obstore would panic on it."""
    prefix = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}.get(scheme, " ")
    variables = {name: value for name, value in environment().items() if name.startswith(prefix)}
    for name, value in {**variables, **options, **(options.get("config") or {})}.items():
        if not isinstance(value, str) or not value:
            continue
        if re.search("(key_id|access_key|token|region|endpoint|_url|_url_s3|account_name)$", name, re.I) and re.search(
            r"[^!-~]", value
        ):
            raise BadValueError(f"The value of {name} holds a space, a line break or a non-ASCII character. Remove it.")
        if re.search("(?<!use_fabric_)(endpoint|endpoint_url(_s3)?|base_url)$", name, re.I) and not re.match(
            "https?://", value
        ):
            raise BadValueError(f"The value of {name} must start with https:// or http://.")


def _s3_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each setting one name, since obstore takes several spellings."""
    return {re.sub("^(aws_)?(session_|default_)?|_url$", "", name.lower()): value for name, value in settings.items()}


def _for_s3(options: dict[str, Any]) -> dict[str, Any]:
    """Makes an argument win over a variable, and a variable over a profile."""
    name = options.pop("profile", None)
    given = _s3_names({**options, **(options.get("config") or {})})
    variables = _s3_names({k: v for k, v in environment().items() if k.startswith("AWS_") and v})
    both = variables | given
    if "endpoint" in given and "endpoint_url_s3" in variables.keys() - given.keys():
        options["aws_endpoint_url_s3"] = given["endpoint"]
    has_keys = "credential_provider" in given or "access_key_id" in (given if name else both)
    if has_keys and name:
        raise BadValueError(f"storage_options has both the profile {name!r} and other credentials. Remove one.")
    if has_keys:
        keys = {key: given.get(key) for key in ("access_key_id", "secret_access_key")}
        is_foreign = variables.get("access_key_id") not in (None, keys["access_key_id"])
        if all(keys.values()) and is_foreign and "token" in variables.keys() - given.keys():
            # obstore would send the token of the environment's keys with these.
            options.setdefault("credential_provider", lambda: {**keys, "expires_at": None})
    elif (name or "profile" in variables) and str(both.get("skip_signature")).lower() not in ("true", "1"):
        try:
            options["credential_provider"] = profile = Profile(name)
        except MissingPackageError as error:
            if name:
                raise
            logging.getLogger("fastloader").warning("AWS_PROFILE is ignored. %s", error)  # a role may still work
        else:
            options |= {key: value for key, value in profile.settings().items() if value and key not in both}
    return options


def keywords_for(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    for name in "client_options", "retry_config", "config":
        if not isinstance(options.get(name, {}), Mapping):
            raise BadValueError(f"The storage option {name} is a {type(options[name]).__name__}. Give a dict.")
    options = _for_s3(dict(options)) if scheme == "s3" else options
    _check_values(scheme, options)
    client_options = {"allow_http": _wants_http(scheme, options), **CLIENT_OPTIONS}
    return {
        **options,
        "client_options": {**client_options, **options.get("client_options", {})},
        "retry_config": {**RETRY_CONFIG, **options.get("retry_config", {})},
    }


def without_secrets(message: str, options: Mapping[str, Any]) -> str:
    """Returns the first line of obstore's complaint about the options, with their values removed."""
    for value in *options.values(), *environment().values():
        if isinstance(value, Mapping):
            message = without_secrets(message, value)
        elif isinstance(value, str) and len(value) > 3:
            message = message.replace(value, "...")
    return message.strip().partition("\n")[0].rstrip(".")

"""`ReadOptions`: the options of `prepare` and `TokenizedDocuments` that say how records are read."""

import codecs
from dataclasses import dataclass
from typing import Any

from fastloader.errors import BadTypeError, BadValueError, check_choice
from fastloader.text.columns import check_keep
from fastloader.text.fields import check_switches, field_names
from fastloader.text.readers import FORMATS


@dataclass(frozen=True)
class ReadOptions:
    """`prepare` documents each field. Make one from a user's arguments with `checked`."""

    text_field: tuple[str, ...] = ()
    separator: str | None = None
    strip: bool = True
    on_error: str = "raise"
    format: str | None = None
    encoding: str | None = None
    keep: tuple[str, ...] = ()

    @staticmethod
    def checked(
        *, text_field: Any, separator: Any, on_error: Any, format: Any, encoding: Any, strip: Any = True, keep: Any = ()
    ) -> "ReadOptions":
        check_switches(strip=strip)
        if separator is not None and not (isinstance(separator, str) and separator):
            raise BadTypeError(f"separator must be None or a non-empty string, but is {separator!r}.")
        try:
            if encoding is not None:
                b"a".decode(encoding := codecs.lookup(encoding).name, "ignore")
        except (LookupError, TypeError):
            raise BadValueError(f"encoding must be a name such as 'cp1252', but is {encoding!r}.") from None
        return ReadOptions(
            () if text_field is None else field_names("text_field", text_field),
            separator and separator.replace("\r\n", "\n"),
            bool(strip),
            check_choice("on_error", on_error, ("raise", "skip")),
            None if format is None else check_choice("format", format, FORMATS),
            encoding,
            check_keep(keep),
        )

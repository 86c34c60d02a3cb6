"""Handles a user's assignment to an attribute of a built-in corpus, which either takes effect or is refused."""

import dataclasses
from typing import Any

from fastloader.corpus import views
from fastloader.corpus.concatenation import Concatenation
from fastloader.corpus.contents import Contents
from fastloader.corpus.documents import EqualLengths
from fastloader.corpus.open.files import FileContents
from fastloader.errors import BadValueError, check_int, check_optional_int

_REMEDIES = {
    "n_tokens": "Take a part of it with split() or select().",
    "dtype": "Pass dtype= to open_corpus.",
    "has_loss_mask": "It can only be turned off, before a sampler is made. Open the corpus again, or use fl.Map.",
}


def _set_document_option(contents: Contents, name: str, value: Any) -> bool:
    """Returns whether the option could be set. It cannot in a view, or once anything has asked for the documents."""
    if "documents" in vars(contents) or isinstance(contents, views.PartOf | Concatenation):
        return False
    before, accepted = {option: getattr(contents, option) for option in ("eos_id", "bos_id", "doc_len")}, False
    try:
        wanted = {**before, name: value}
        # In memory, the last document may be shorter. Files are opened again when unpickled, which would refuse that.
        is_in_memory = not isinstance(contents, FileContents)
        contents.set_document_options(wanted["eos_id"], wanted["bos_id"], None if is_in_memory else wanted["doc_len"])
        contents.doc_len = check_optional_int("doc_len", wanted["doc_len"])
        if name != "doc_len":
            accepted = True
        elif value is None:
            accepted = not isinstance(contents.documents, EqualLengths)
        else:  # an index takes precedence
            documents = contents.documents
            accepted = isinstance(documents, EqualLengths) and documents.length == value
    finally:
        vars(contents).pop("documents", None)
        if not accepted:
            vars(contents).update(before)
    if accepted and isinstance(contents, FileContents):  # unpickling opens the files again, with these options
        contents.options = dataclasses.replace(contents.options, **{key: getattr(contents, key) for key in before})
    return accepted


def assign(contents: Contents, name: str, value: Any) -> Contents:
    """Returns the corpus's contents after the assignment, which may be a new view."""
    if name == "n_tokens" and not contents.in_use and contents.documents is None:
        return views.head(contents, check_int(f"n_tokens of {contents.name}", value, 1, contents.n_tokens))
    if name == "has_loss_mask" and not value and not contents.in_use:
        return views.Unmasked(contents)
    if name not in _REMEDIES and _set_document_option(contents, name, value):
        return contents
    remedy = _REMEDIES.get(name, f"Pass {name}= to open_corpus or from_arrays. An index takes precedence over it.")
    raise BadValueError(f"Setting {name} to {value!r:.80} cannot take effect on {contents.name}. {remedy}")

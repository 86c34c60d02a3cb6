"""Recognises a `prepare` call that has already finished, as when a notebook's cell or a scheduler's job runs again."""

import hashlib
import logging
from collections.abc import Callable

from fastloader.corpus import manifest as prepared
from fastloader.errors import FastloaderError
from fastloader.io.file import File
from fastloader.io.folders import Folder
from fastloader.prepare.worker import tokenizer_key
from fastloader.text.encoding import Encoder
from fastloader.text.inputs import Inputs

CALL = "call"  # the key in the manifest's settings


def call_digest(inputs: Inputs, encoder: Encoder, settings: object) -> str | None:
    """Hashes all that decides a call's output. Returns None unless every input is a file whose version is known."""
    files = [item for item in inputs.items if isinstance(item, File) and not item.is_pipe and item.has_version]
    if len(files) < len(inputs.items):
        return None
    versions = [(file.name, file.size, file.version) for file in files]
    everything = versions, inputs.skipped, tokenizer_key(encoder), settings
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]


def finished_manifest(folder: Folder, this_call: Callable[[], str | None]) -> prepared.Manifest | None:
    """Returns the folder's manifest if the same call wrote it, and all its files are still there."""
    try:
        manifest = prepared.read_manifest(folder.path)
        if manifest is None or CALL not in manifest.settings or manifest.settings[CALL] != this_call():
            return None
        names = [name.rpartition("/") for name in manifest.checksums()]
        listed = {parent: (folder / parent if parent else folder).listing()[0] for parent in {own[0] for own in names}}
    except FastloaderError:
        return None
    if not all(name in listed[parent] for parent, _, name in names):
        return None
    logging.getLogger("fastloader").info("%s was already prepared by the same call.", folder.path)
    return manifest

"""Downloads the token files that were found on the Hugging Face Hub, with the other files that opening them reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fastloader.corpus import manifest as prepared
from fastloader.corpus.formats import bare, index_json, listed_shards, sidecar_paths
from fastloader.corpus.formats.saved_dataset import STATE, data_files
from fastloader.corpus.shard import Hints
from fastloader.io.hub.repositories import Repository
from fastloader.io.paths import AnyPath, appended
from fastloader.io.remote.urls import Url


def _companions(path: AnyPath, hints: Hints) -> Iterator[AnyPath]:
    """Yields what opening `path` may read. Some of these may not exist."""
    folder = path.parent
    if path.name == STATE:
        yield from (folder / name for name in data_files(folder) or ())
    elif listed := listed_shards(path):
        yield from listed
    elif path.stem in prepared.SPLITS and (manifest := prepared.read_manifest(folder)) and path.stem in manifest.splits:
        split = manifest.splits[path.stem]
        shards = (entry.file_name(suffix) for entry, _, _ in manifest.parts_of(split) for suffix in entry.sizes)
        yield from (folder / name for name in (*split.checksums, *shards, *manifest.tokenizer_files))
    else:
        bare.check_name(path, hints)  # now, since a dataset of text may be very large
        yield from (*sidecar_paths(path), appended(path, ".metadata"), folder / index_json.NAME)


def downloaded(paths: Sequence[AnyPath], hints: Hints) -> list[AnyPath]:
    """Returns `paths`, with each that is on the Hub replaced by its copy in Hugging Face's cache."""
    wanted: dict[Repository, list[str]] = defaultdict(list)
    local = list(paths)
    for i, path in enumerate(paths):
        if isinstance(path, Url) and isinstance(path.bucket, Repository):
            wanted[path.bucket] += [own.key for own in (path, *_companions(path, hints)) if isinstance(own, Url)]
            local[i] = path.bucket.local_path(path.key)
    for repository, keys in wanted.items():
        repository.download(keys)
    return local

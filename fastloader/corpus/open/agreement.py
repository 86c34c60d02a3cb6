"""Checks that the shards of one corpus belong together. A damaged or half-copied shard often looks fine alone.

Files in one folder were written together, so a difference between them is damage. Across folders, the user may
have joined two datasets on purpose, and gets a warning.
"""

from collections.abc import Callable, Sequence

from fastloader.corpus.formats import bare, datatrove, native, olmo
from fastloader.corpus.shard import Shard
from fastloader.errors import BadValueError

_JOIN = "If they are meant to differ, open them as two corpora, and join those with fl.concatenate."


def without_empty(shards: Sequence[Shard]) -> list[Shard]:
    """Drops the empty shards that parallel writers leave. An empty bare file may be a failed copy, so it is refused."""
    full = [shard for shard in shards if shard.n_tokens]
    for shard in shards:
        if not shard.n_tokens and (not full or shard.format in (bare.FORMAT, olmo.FORMAT)):
            raise BadValueError(f"{shard.file.path} is empty: it holds no tokens. Leave it out, or write it again.")
    return full


def _lacking(
    shards: Sequence[Shard], has: Callable[[Shard], object], group: Callable[[Shard], object]
) -> tuple[Shard, Shard] | None:
    """Returns a shard for which `has` is false, and one of the same `group` for which it is true, if there are such."""
    having = [shard for shard in shards if has(shard)]
    if len(having) in (0, len(shards)):
        return None
    examples = {group(shard): shard for shard in having}
    return next(((s, examples[group(s)]) for s in shards if not has(s) and group(s) in examples), None)


def _siblings(shard: Shard) -> object:
    return shard.file.path.parent, shard.file.path.suffix.lower()


def check_agreement(shards: Sequence[Shard], *, documents_given: bool) -> str | None:
    """Refuses shards that cannot belong together, and returns a warning if in doubt. Pass the empty shards too."""
    if len(shards) == 1:
        return None
    full = [shard for shard in shards if shard.n_tokens]
    if pair := _lacking(full, lambda shard: shard.header_bytes, _siblings):
        raise BadValueError(
            f"{pair[0].file.path} has no header, but {pair[1].file.path} has that of {pair[1].format}, so it may be "
            f"damaged. Copy it again, or leave it out. {_JOIN}"
        )
    if other := next((shard for shard in full if shard.dtype != full[0].dtype), None):
        raise BadValueError(
            f"{other.file.path} has dtype {other.dtype}, but {full[0].file.path} has {full[0].dtype}. "
            f"Check that its index was copied too. {_JOIN}"
        )
    unlisted = [shard for shard in full if shard.format != native.FORMAT]  # a manifest says whether there is a mask
    for group in _siblings, lambda shard: shard.format:
        if pair := _lacking(unlisted, lambda shard: shard.has_mask, group):
            message = (
                f"{pair[0].file.path} has no loss mask, but {pair[1].file.path} has "
                f"{pair[1].mask.path.name if pair[1].mask else 'one'}, so all its tokens would be learned. Copy its "
                f"mask too. {_JOIN}"
            )
            if group is _siblings:
                raise BadValueError(message)
            return message
    if pair := _lacking(shards, lambda shard: shard.index, lambda shard: shard.file.path.suffix.lower()):
        if not pair[0].n_tokens and pair[0].format == datatrove.FORMAT:
            return f"{pair[0].file.path} is empty and has no index, so it may be a failed copy. Copy or delete it."
        if not documents_given and not pair[0].doc_len:
            return (
                f"{pair[0].file.path} has no index, but {pair[1].file.path} has "
                f"{pair[1].index and pair[1].index.path.name}, so no index is used. Copy its index too. {_JOIN}"
            )
    if other := next((shard for shard in full if shard.format != full[0].format), None):
        return (
            f"{other.file.path} has the {other.format} format, but {full[0].file.path} has the {full[0].format} "
            f"format. Check that both belong to this corpus and have all their files. {_JOIN}"
        )
    return None

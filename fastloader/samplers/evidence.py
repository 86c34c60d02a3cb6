"""What a state records of a sampler beyond its identity, and the way to the corpora behind it.

A state must match an identity exactly. Evidence is compared only where both sides have it, so more can be added without
refusing older states. It is a flat dict, whose keys are paths such as "sources.web.corpus.shard_order".
"""

from typing import Any

from fastloader.corpus import Contents
from fastloader.corpus.evidence import INDEX_CHECKSUMS
from fastloader.samplers.base import Sampler
from fastloader.samplers.composite import Composite, Evidence
from fastloader.samplers.rows.token_sampler import PieceSampler
from fastloader.samplers.wrappers import Wrapper

SOURCE_INDEX = "source_index"


def under(path: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {f"{path}.{name}": value for name, value in entries.items()}


def token_samplers_behind(sampler: Sampler, n_rows: int) -> dict[str, PieceSampler]:
    """Those in use after `n_rows` rows, by the path of their corpus, through any wrappers and mixtures."""
    if isinstance(sampler, Wrapper):
        return token_samplers_behind(sampler.sampler, n_rows)
    if isinstance(sampler, PieceSampler):
        return {"corpus": sampler}
    found: dict[str, PieceSampler] = {}
    for name, inner in sampler.inner_samplers(n_rows).items() if isinstance(sampler, Composite) else ():
        found |= under(name, token_samplers_behind(*inner))
    return found


def corpora_behind(sampler: Sampler, n_rows: int) -> dict[str, Contents]:
    return {path: inner.contents for path, inner in token_samplers_behind(sampler, n_rows).items()}


def _is_missing_from_identity(kind: type[Sampler]) -> bool:
    """True of a subclass that may change the rows, but inherits an identity which does not name it."""
    owner = next(base for base in kind.__mro__ if "identity" in vars(base))
    if owner is kind or owner is Sampler:
        return False
    return owner is Wrapper or any("fill" in vars(base) for base in kind.__mro__[: kind.__mro__.index(owner)])


def evidence_of(sampler: Sampler, n_rows: int) -> Evidence:
    """For the first `n_rows` rows. The first call reads samples of each corpus's shards."""
    found: Evidence = {"subclasses": []}
    if isinstance(sampler, Wrapper):
        found = evidence_of(sampler.sampler, n_rows)
    elif isinstance(sampler, Composite):
        found |= sampler.inner_evidence(n_rows)
    elif hasattr(type(sampler), "track_samples"):
        found["track_samples"] = sampler.track_samples  # type: ignore[attr-defined]
    elif isinstance(sampler, PieceSampler):
        found |= {"rows_per_epoch": sampler.rows_per_epoch, **under("corpus", sampler.contents.evidence)}
        if (index := f"corpus.{INDEX_CHECKSUMS}") in found and "documents" not in PieceSampler.identity(sampler, 0):
            del found[index]  # the rows do not depend on where documents start
    if _is_missing_from_identity(type(sampler)):
        found["subclasses"] = [*found["subclasses"], type(sampler).__name__]
    return found

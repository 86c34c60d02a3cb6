"""Reads ids, masks and the edges of packed documents from records that are already tokenized."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask, as_int32, mask_array, token_array
from fastloader.corpus.spelling import Speller, bare_name, may_say_what_to_learn, truth
from fastloader.errors import BadValueError, FastloaderError

IDS, LABELS, ATTENTION = "input_ids", "labels", "attention_mask"
MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # in these, 1 marks a token to learn
FIELDS = (IDS, LABELS, ATTENTION, *MASKS)
# Where the documents of a packed record meet, as NeMo, TRL, FlashAttention and Hugging Face's models have it.
PACKING = STARTS, LENGTHS, EDGES, POSITIONS = "seq_start_id", "seq_lengths", "cu_seqlens", "position_ids"
IGNORED_LABEL = -100
NO_MASK = "records with no loss mask among records that have one, so that all their tokens are learned"
_REMOVED = "tokens removed as padding, as position_ids shows them to be. If they are not, give seq_lengths"
_MAY_BE_PADDING = "packed documents that hold only one id. If they are padding, give them an attention_mask of 0"

_SPELLER = Speller((*FIELDS, *PACKING))
_OTHER_LAYOUTS = re.compile(
    r"(segment|sequence|seq|doc|document)ids?|(cu)?(seq|doc)len(gth)?s.*|lengths?|seqidx|inputpos|positions|target(s|ids)"
    r"|(inputs|targets)(segmentation|position)"
)
_PROMPT_END = re.compile(r"(prompt|prefix|context)len(gth)?|(answer|completion|response)start(idx|index)?")

Tokens = tuple[NDArray[np.int32], Mask | None]  # a document's ids, and its loss mask if it has one


def packed_warning(field: str) -> str:
    shifted = ", and a loss_mask from NeMo is one token early" * (field == STARTS)
    return (
        f"{field} shows that another tool has packed{' or padded' * (field == POSITIONS)} the records. Each is read as "
        f"one document, so the documents in it attend to each other{shifted}. Run `fastloader prepare` on the "
        "records, which separates them again."
    )


def unread_mask(field: str) -> str:
    return (
        f"records whose {field!r} is not read. Name a mask of 0 and 1 'loss_mask', and ids with {IGNORED_LABEL} "
        f"{LABELS!r}. Of packed documents, name the lengths {LENGTHS!r}, the starts {EDGES!r}, the positions "
        f"{POSITIONS!r}, or numbers from 1 {ATTENTION!r}"
    )


def is_list(value: Any) -> bool:
    """Whether a value is a list or an array, or the text of one."""
    return value.lstrip().startswith("[") if isinstance(value, str) else isinstance(value, list) or np.ndim(value) > 0


def spelled(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Respells the record's fields. One that is spelled otherwise and holds no list, such as a class, is left out."""
    if (fields := _SPELLER.spell(record)) is record:
        return record
    return {
        name: value
        for name, value in fields.items()
        if record.get(name, fields) is value or name == IDS or is_list(value)
    }


def may_be_mask(name: object) -> bool:
    """Whether a field's name suggests a loss mask, or the edges of packed documents."""
    bare = bare_name(name)
    is_layout = _OTHER_LAYOUTS.fullmatch(bare) or _PROMPT_END.fullmatch(bare)
    return bare != "specialtokensmask" and bool(is_layout or may_say_what_to_learn(name))


@functools.lru_cache(maxsize=1024)
def near_misses(keys: tuple[str, ...]) -> list[str]:
    """Returns the keys that are not read although they may be masks."""
    return [key for key in keys if key not in (*FIELDS, *PACKING) and may_be_mask(key)]


def unread_in(record: Mapping[str, Any]) -> list[str]:
    """Returns the near misses that hold a list, or a number that may say where the prompt ends."""
    return [
        key
        for key in near_misses(tuple(record))
        if is_list(record[key]) or (record[key] is not None and _PROMPT_END.fullmatch(bare_name(key)))
    ]


def _converted(values: Any) -> Any:
    """Converts a list of integers, which `token_array` does quickest. Anything else is left for its reader to check."""
    if isinstance(values, list) and values and type(values[0]) is int:
        with contextlib.suppress(FastloaderError):
            return token_array("", values)
    return values


def _mask(name: str, values: Any, n_tokens: int) -> Mask:
    if isinstance(values, list) and values and isinstance(values[0], str):
        values = [truth(value) for value in values]
    return mask_array(name, _converted(values), n_tokens)


def _real(values: Any, n_tokens: int) -> Mask:
    try:
        return _mask(ATTENTION, values, n_tokens)
    except BadValueError:  # it may number the documents of a packed record
        if (numbers := token_array(ATTENTION, values)).min(initial=0) < 0:
            raise
        return mask_array(ATTENTION, numbers > 0, n_tokens)


def real_and_learned(record: Mapping[str, Any], ids: NDArray[Any]) -> tuple[Mask | None, Mask | None]:
    """Returns two masks over `ids`: the tokens that are not padding, and the tokens that every loss mask selects.

    Either is None if the record has no field for it. A field that is None counts as missing, as in Parquet.
    """
    masks = [_mask(name, record[name], len(ids)) for name in MASKS if record.get(name) is not None]
    real = None if record.get(ATTENTION) is None else _real(record[ATTENTION], len(ids))
    if record.get(LABELS) is not None:
        if len(labels := token_array(LABELS, record[LABELS])) != len(ids):
            raise BadValueError(f"{LABELS} has {len(labels)} entries for {len(ids)} {IDS}. Give one for each.")
        masks.append(labels != IGNORED_LABEL)
        if np.any(masks[-1] & (labels != ids), where=True if real is None else real):
            raise BadValueError(
                f"{LABELS} differs from {IDS} where it is not {IGNORED_LABEL}, as if it were shifted. Align the two."
            )
    return real, np.logical_and.reduce(masks) if masks else None


def has_inner_padding(real: Mask) -> bool:
    indices = np.flatnonzero(real)
    return bool(len(indices) and indices[-1] - indices[0] >= len(indices))


def _marks(values: Any) -> NDArray[Any]:
    """Returns a flat list of numbers as an array, and an empty array for anything else."""
    with contextlib.suppress(ValueError):
        if (marks := np.asarray(_converted(values))).ndim == 1 and marks.dtype.kind in "iuf":
            return marks
    return np.empty(0, np.int64)


def marked_starts(name: str, values: Any, real: Mask | None, *, repeats: bool = True) -> Ints:
    """Returns the real tokens, after the first, at which `attention_mask` changes, or `position_ids` restarts.

    With `repeats`, a position that is repeated counts too. Positions that are all equal say nothing.
    """
    if (marks := _marks(values)).max(initial=0) <= (name == ATTENTION) or marks.min() == marks.max():
        return np.empty(0, np.int64)
    at = np.flatnonzero(real) if real is not None and len(real) == len(marks) else np.arange(len(marks))
    before, after = marks[at[:-1]], marks[at[1:]]
    is_start = (after < before) | (after == 0) | ((after == before) & repeats) if name == POSITIONS else after != before
    return at[1 + np.flatnonzero(is_start)]


def packing_field(record: Mapping[str, Any], real: Mask | None) -> str | None:
    """Returns the name of the field that shows the record to be packed, if there is one."""
    for name in STARTS, LENGTHS, EDGES, ATTENTION, POSITIONS:
        if (values := record.get(name)) is None or not is_list(values):
            continue
        if name not in (ATTENTION, POSITIONS) or len(marked_starts(name, values, real)):
            return name
    return None


def _starts(name: str, values: Any, real: Mask) -> Ints:
    """Returns where the documents of a packed record start, according to the field `name`."""
    if name in (ATTENTION, POSITIONS):
        if len(values) != len(real):
            raise BadValueError(f"{name} has {len(values)} entries for {len(real)} {IDS}. Give one for each.")
        return marked_starts(name, values, real, repeats=False)
    numbers, n = token_array(name, values).astype(np.int64), len(real)
    numbers = numbers[: len(np.trim_zeros(numbers + 1, "b"))]  # without padding of -1
    if name == LENGTHS and numbers.min(initial=0) >= 0 and numbers.sum() in (n, real.sum()):
        ends = np.cumsum(numbers)
        return ends if numbers.sum() == n else np.append(np.flatnonzero(real), n)[ends]
    if name != LENGTHS and numbers[:1].tolist() == [0] and np.diff(numbers, append=n).min() >= 0:
        return numbers
    remedy = "each document's length" if name == LENGTHS else "each document's start, in order from 0"
    raise BadValueError(f"{name} is {numbers.tolist()!r:.60}, but there are {n} {IDS}. Give {remedy}.")


def _unpadded(ids: NDArray[np.int32], real: Mask, learned: Mask | None) -> Tokens:
    if real.all():
        return ids, learned
    if has_inner_padding(real):
        raise BadValueError(
            f"{ATTENTION} is 0 between real tokens. Padding may only be at either end of a document. "
            "If the records are packed, run `fastloader prepare` on them."
        )
    return ids[real], None if learned is None else learned[real]


def tokens_and_mask(record: Mapping[str, Any]) -> Tokens:
    """Returns a record's ids without padding, and its loss mask, or None if it has no mask."""
    ids = as_int32(IDS, token_array(IDS, record[IDS]))
    real, learned = real_and_learned(record, ids)
    return (ids, learned) if real is None else _unpadded(ids, real, learned)


def _real_by_position(ids: NDArray[np.int32], positions: NDArray[Any], learned: Mask | None) -> Mask:
    """Finds padding that no `attention_mask` marks: a run of one id at either end, cut off where positions do not rise.

    That covers padding whose positions are 0 or 1, repeat the last or restart, unless some of it is learned.
    """
    n, real = len(ids), np.ones(len(ids), bool)
    if len(positions) != n or not n:
        return real
    cuts = 1 + np.flatnonzero(positions[1:] <= positions[:-1])
    changes = 1 + np.flatnonzero(ids[1:] != ids[:-1])
    if len(cuts) and not len(changes) and (learned is None or not learned.any()):
        return ~real
    if len(changes) and len(cuts) < n - 1:  # positions that never rise are placeholders, and say nothing
        for run in slice(cuts[cuts <= changes[0]].max(initial=0)), slice(cuts[cuts >= changes[-1]].min(initial=n), n):
            real[run] = learned is not None and learned[run].any()
    return real & (positions >= 0) if positions.max() >= 0 else real


def documents_in(record: Mapping[str, Any], altered: Counter[str]) -> list[Tokens]:
    """Returns a record's documents, which are several if it is packed. Counts padding that no mask marks."""
    ids = as_int32(IDS, token_array(IDS, record[IDS]))
    record = {**record, ATTENTION: _converted(record.get(ATTENTION))}  # once, since it is read twice
    real, learned = real_and_learned(record, ids)
    if (name := packing_field(record, real)) is None and POSITIONS not in record:
        return [(ids, learned) if real is None else _unpadded(ids, real, learned)]
    is_marked = real is not None and not real.all()
    if name in (None, POSITIONS) and not is_marked:
        real = _real_by_position(ids, _marks(record[POSITIONS]), learned)
        altered.update([_REMOVED] * int(np.sum(~real)))
    real = np.ones(len(ids), bool) if real is None else real
    if not len(ids) or name is None:
        return [_unpadded(ids, real, learned)]
    edges = np.unique([0, *_starts(name, record[name], real), len(ids)])
    if name == STARTS and record.get("loss_mask") is not None:  # NeMo marks the token before each one to learn
        aligned = np.roll(_mask("loss_mask", record["loss_mask"], len(ids)), 1)
        aligned[edges[:-1]] = False
        learned = real_and_learned({**record, "loss_mask": aligned}, ids)[1]
    spans = map(slice, edges[:-1], edges[1:])
    documents = [_unpadded(ids[s], real[s], None if learned is None else learned[s]) for s in spans]
    if not is_marked:
        altered.update(_MAY_BE_PADDING for own, _ in documents if len(own) and own.min() == own.max())
    return documents

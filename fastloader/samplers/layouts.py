"""`Layout`: rows under the keys and conventions of another project's trainer. It imports no trainer."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastloader.corpus.tokenized import IGNORED_LABEL
from fastloader.errors import BadValueError, check_choice
from fastloader.fixed import fixed
from fastloader.samplers.base import Arrays, Ints, Sampler, check_fill
from fastloader.samplers.fields import Field, Role, allocate, role_of, with_role
from fastloader.samplers.rows.piece_sampler import PieceSampler, token_samplers
from fastloader.samplers.traits import Traits, built_in
from fastloader.samplers.tree import walk
from fastloader.samplers.wrappers import Wrapper

# For each layout: the keys that are one of our fields under another name, and the keys that are computed.
_RENAMED = {
    "maxtext": {
        "inputs": "inputs",
        "targets": "targets",
        "inputs_position": "positions",
        "inputs_segmentation": "segment_ids",
    },
    "tunix": {
        "input_tokens": "tokens",
        "input_mask": "loss_mask",
        "positions": "positions",
        "segment_ids": "segment_ids",
    },
    "huggingface": {"input_ids": "tokens", "position_ids": "positions"},
    "padded": {"input_ids": "tokens", "position_ids": "positions"},  # Hugging Face's, for one document a row
    "dpo": {},
}
_COMPUTED = {
    "maxtext": ("targets_position", "targets_segmentation"),
    "tunix": (),
    "huggingface": ("labels",),
    "padded": ("labels", "attention_mask"),
    "dpo": ("prompt_ids", "prompt_mask", "chosen_ids", "chosen_mask", "rejected_ids", "rejected_mask"),
}
_HUGGING_FACE_ROLES = {"input_ids": Role.INPUT | Role.LENGTH, "position_ids": Role.NONE, "labels": Role.NONE}
_ONE_PROMPT = (
    "Tunix's DPO takes one prompt for both sides, and then answers that are learned whole. Leave out such pairs with "
    "corpus.select, or train on the fields of Preferences, which allow any mask."
)


def _computed(trainer: str, rows: Mapping[str, Any]) -> dict[str, Any]:
    """The computed keys of a layout of single rows. The arrays may be NumPy's or JAX's."""
    if trainer == "maxtext":
        return {"targets_position": rows["positions"], "targets_segmentation": rows["segment_ids"] * rows["loss_mask"]}
    if trainer == "huggingface":
        return {"labels": rows["tokens"].__array_namespace__().where(rows["loss_mask"], rows["tokens"], IGNORED_LABEL)}
    if trainer == "padded":
        return _computed("huggingface", rows) | {"attention_mask": rows["segment_ids"] != 0}
    return {}


def under_keys_of(trainer: str, rows: Mapping[str, Any]) -> dict[str, Any]:
    return {key: rows[ours] for key, ours in _RENAMED[trainer].items()} | _computed(trainer, rows)


def _dtype_of(name: str) -> Any:
    return np.dtype(bool if name.endswith("_mask") else np.int32)


def _check_shift(sampler: Sampler, trainer: str, *, shift: bool) -> None:
    """Renaming the fields in a wrapper cannot put back an end token, so the samplers behind it are checked too."""
    wrong = [name for name, inner in token_samplers(sampler) if inner.gives_targets != shift]
    if wrong or ("inputs" if shift else "tokens") not in sampler.fields:
        what = f"source {wrong[0]!r}" if wrong and wrong[0] else f"this {type(sampler).__name__}"
        kind = "Padded" if any(inner.__traits__().counts_slots for _, inner in token_samplers(sampler)) else "Packed"
        if shift:
            raise BadValueError(
                f"{trainer} takes inputs and targets, but {what} does not give them. Use fl.{kind} with shift=True."
            )
        raise BadValueError(
            f"{trainer} shifts tokens itself, but {what} does not give unshifted tokens, and from inputs it would "
            f"never learn the end token. Use fl.{kind} with shift=False."
        )


def _check_fields(sampler: Sampler, trainer: str, required: Iterable[str], shape: tuple[int, ...]) -> None:
    for name in sorted({*required, *sampler.fields.keys() & {"segment_ids", "positions", "loss_mask"}}):
        if (field := sampler.fields.get(name)) != (wanted := Field(shape, _dtype_of(name))):
            raise BadValueError(
                f"The layout for {trainer} needs the field {name!r} as {wanted.dtype}{list(shape)}, but it is "
                f"{field or 'missing'}. Keep the fields of Packed or Preferences as they are; segments=True gives them "
                "to windows."
            )


def _check_prompts(sampler: Sampler) -> None:
    """Refuses now the pairs that would stop a run midway. It does not look behind a wrapper, which may change them."""
    for _, inner, _ in walk(sampler, enter=lambda outer: not outer.__traits__().wraps):
        list_irregular = inner.__traits__().irregular_pairs
        if isinstance(inner, PieceSampler) and list_irregular and len(irregular := list_irregular()):
            raise BadValueError(
                f"{len(irregular)} preference pairs of {inner.contents.name}, such as {irregular[:5].tolist()}, have "
                f"prompts of two lengths, or masked tokens within an answer. {_ONE_PROMPT}"
            )


@fixed("fields")
class Layout(Wrapper):
    """The rows of `sampler`, as a trainer takes them. Fields that your own wrappers added are passed on.

    Args:
        trainer: "maxtext", for rows with `inputs`, `targets` and segments; or "tunix" or "huggingface", for
            `Packed(shift=False)`. "tunix" also takes `Preferences`, and then gives the keys of its DPO trainer.
            `Padded` serves wherever `Packed` does, and "huggingface" then adds `attention_mask`.
    """

    def __init__(self, sampler: Sampler, trainer: str) -> None:
        super().__init__(sampler)
        self.trainer = self._layout = check_choice("trainer", trainer, ("maxtext", "tunix", "huggingface"))
        given = sampler.fields
        shape = next((given[name].shape for name in ("inputs", "tokens") if name in given), ())
        if "inputs" in given and len(shape) == 2:
            if trainer != "tunix":
                raise BadValueError(f"There is no layout of preference pairs for {trainer!r}. Pass trainer='tunix'.")
            self._layout = "dpo"
            _check_fields(sampler, trainer, ("inputs", "targets", "loss_mask"), (2, shape[1]))
            _check_prompts(sampler)
            for name, field in given.items():
                if Role.COLUMN in role_of(name, given) and "sequence" in (field.axes or ()):
                    raise BadValueError(
                        f"Tunix's DPO layout moves tokens, so the token column {name!r} would no longer match them. "
                        "Store it per document, or train on the fields of Preferences."
                    )
        else:
            _check_shift(sampler, trainer, shift=trainer == "maxtext")
            _check_fields(sampler, trainer, (*_RENAMED[trainer].values(), "loss_mask"), shape[-1:])
            if trainer == "huggingface" and "segment_ids" in given and Role.STANDARD in role_of("length", given):
                self._layout = "padded"
        names = *_RENAMED[self._layout], *_COMPUTED[self._layout]
        self._passed = [name for name in given if Role.STANDARD not in role_of(name, given)]
        if clash := next((name for name in self._passed if name in names), None):
            raise BadValueError(f"The sampler has a field {clash!r}, which Layout adds itself. Rename it.")
        self.fields = {name: Field(shape[-1:], _dtype_of(name), axes=("sequence",)) for name in names}
        self.fields |= {name: given[name] for name in self._passed}
        if trainer == "huggingface":
            self.ignored_values = {**self.ignored_values, "labels": IGNORED_LABEL}
            for name, role in _HUGGING_FACE_ROLES.items():
                self.fields[name] = with_role(name, self.fields[name], role | Role.INDEX)

    def __traits__(self) -> Traits:
        renames = self._layout != "dpo"
        return Traits(wraps=True, keeps_slots=renames, trainer=self._layout if renames else None)

    @built_in
    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        numbers, out = check_fill(self.fields, row_numbers, out)
        rows = {ours: out[key] for key, ours in _RENAMED[self._layout].items()} | {n: out[n] for n in self._passed}
        rows |= allocate({name: field for name, field in self.sampler.fields.items() if name not in rows}, len(numbers))
        self.sampler.fill(numbers, rows)
        for key, array in _computed(self._layout, rows).items():
            out[key][:] = array
        if self._layout == "dpo":
            for i, number in enumerate(numbers.tolist()):
                self._divide_pair(number, {n: rows[n][i] for n in rows}, {n: out[n][i] for n in _COMPUTED["dpo"]})

    def _divide_pair(self, number: int, row: Arrays, out: Arrays) -> None:
        """Splits a pair into its prompt and two answers, padded with 0. Unlearned tokens at the end are left out."""
        inputs, targets, mask = row["inputs"], row["targets"], row["loss_mask"]
        for array in out.values():
            array[:] = 0
        if not mask.any():  # the pair is excluded
            return
        first, counts = int(mask[0].argmax()), mask.sum(1).tolist()
        whole = all(n and np.count_nonzero(mask[side, first : first + n]) == n for side, n in enumerate(counts))
        if not whole or not np.array_equal(*inputs[:, : first + 1]):
            try:
                held = f", which holds {self.spans(number)},"
            except TypeError:  # a user's sampler need not explain its rows
                held = ""
            raise BadValueError(
                f"Row {number}{held} has two different prompts, or masked tokens within an answer. {_ONE_PROMPT}"
            )
        out["prompt_ids"][-first - 1 :], out["prompt_mask"][-first - 1 :] = inputs[0, : first + 1], True
        for side, (name, n) in enumerate(zip(("chosen", "rejected"), counts, strict=True)):
            out[f"{name}_ids"][:n], out[f"{name}_mask"][:n] = targets[side, first : first + n], True

    def identity(self, n_rows: int) -> dict[str, Any]:
        return {"sampler": "Layout", "trainer": self.trainer, "rows": super().identity(n_rows)}

"""Tells from their names which of some files are held-out data, so that none joins the training data unnoticed."""

import functools
import operator
import os
import re
from collections import Counter
from collections.abc import Sequence

from fastloader.io.paths import AnyPath

_HELD_OUT = re.compile(r"(val|valid|validation|test|testing|dev|eval|evaluation|heldout|holdout)(?:set)?")
_WORD = re.compile(r"(?i:h[eo]ld[-_]?out)|[A-Z]?[a-z]+|[A-Z]+")


def short_names(files: Sequence[AnyPath]) -> list[str]:
    """Returns each path without the folders that all of them have in common."""
    paths = [str(file) for file in files]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - `commonpath` would mangle a URL
    return [path[start:] for path in paths]


def split_words(files: Sequence[AnyPath]) -> list[str | None]:
    """Returns the split that each file's name suggests: "train", a word for held-out data such as "val", or None."""
    names = [
        tuple(re.sub("[-_]", "", word).lower() for word in _WORD.findall(name.removesuffix(file.suffix)))
        for file, name in zip(files, short_names(files), strict=True)
    ]
    distinct = set(names)
    # Words that all the files have are the dataset's name, as "test" is in test_corpus_train.bin.
    common = functools.reduce(operator.and_, map(Counter, distinct)) if names else Counter()
    any_train = any("train" in name for name in distinct)

    def split_of(name: tuple[str, ...]) -> str | None:
        rest = list((Counter(name) - common).elements())
        if "train" in rest or name[-1:] == ("train",):
            return "train"
        words = [match[1] for word in rest if (match := _HELD_OUT.fullmatch(word))]
        # Unless some file is named "train", the word must come last: dev_to_0.bin is not held out.
        return min(words) if words and (any_train or _HELD_OUT.fullmatch(rest[-1])) else None

    return list(map({name: split_of(name) for name in distinct}.__getitem__, names))


def held_out_among(files: Sequence[AnyPath]) -> list[tuple[str, AnyPath]]:
    """Returns each held-out file with the word that marks it. The list is empty if all the files are held out."""
    held = [(word, file) for word, file in zip(split_words(files), files, strict=True) if word and word != "train"]
    return held if len(held) < len(files) else []

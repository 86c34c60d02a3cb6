"""`prepare(sample=)`: chooses a share of the tasks, without reading any."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, cast

from fastloader.errors import BadValueError
from fastloader.io.file import File
from fastloader.prepare.tasks import MIN_TASK_BYTES, FileTask, Task
from fastloader.text.findings import Findings
from fastloader.text.inputs import Inputs

DIVISIBLE = "Only uncompressed JSON Lines, and Parquet of many row groups, are divided within a file."


class Sample:
    """The tasks whose numbers hash lowest with the seed. So a larger share contains a smaller one."""

    def __init__(self, share: Any, seed: int) -> None:
        try:
            self._share, self._seed = Fraction(str(share)), seed
            if isinstance(share, str) or not 0 < self._share <= 1:
                raise ValueError
        except ValueError:
            raise BadValueError(f"sample must be a share above 0 and at most 1, but is {share!r}.") from None
        self.settings = {"sample": float(self._share), "seed": seed}
        self.described, self._total_bytes, self._takes_all = "", 0, False

    def choose(self, inputs: Inputs, planned: Iterable[Task | None]) -> list[FileTask]:
        if inputs.total_bytes is None:
            pipes = [item.name for item in inputs.items if isinstance(item, File) and item.is_pipe]
            what = f"{pipes[0]} is a pipe" if pipes else "inputs has an iterable or a dataset that must be streamed"
            raise BadValueError(
                f"sample= chooses parts of files, but {what}. Save the records as JSON Lines or Parquet, or take the "
                "first ones with max_documents= (--max-documents)."
            )
        tasks = cast(list[FileTask], list(planned))
        ranked = sorted(range(len(tasks)), key=lambda i: hashlib.sha256(b"%d %d" % (self._seed, i)).digest())
        chosen = sorted(ranked[: math.ceil(self._share * len(tasks))])
        self.described = f"sample={float(self._share):g} chose {len(chosen):,} of {len(tasks):,} tasks"
        self._total_bytes, self._takes_all = inputs.total_bytes, len(chosen) == len(tasks)
        return [dataclasses.replace(tasks[i], alone=not self._takes_all) for i in chosen]

    def report(self, findings: Findings, *, splits_by_order: bool) -> dict[str, float]:
        """Adds warnings to the findings of the finished tasks, and returns the settings for the manifest."""
        real = 1.0 if self._takes_all else min(1.0, findings.sampled.total() / self._total_bytes)
        if real > 2 * self._share:
            findings.hints["sample"] = (
                f"{self.described}, which hold {real:.2%} of the input. A task is {MIN_TASK_BYTES >> 20} MB or more, "
                "so for a small input, use max_documents= (--max-documents). For a large one, give it in more files "
                f"of equal size. {DIVISIBLE}"
            )
        if splits_by_order and self._share < 1:
            findings.hints["sampled splits"] = (
                "The splits are by order, so they move with sample=, and a larger sample trains on what this one holds "
                "out. Pass split_by='hash' (--split-by hash) to keep each document in one split."
            )
        return self.settings | {"sampled_share": real}

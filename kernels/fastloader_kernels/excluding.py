"""Blanks the tokens of excluded documents in rows that are already filled.

`ranges` has a row for each excluded range of tokens, sorted and disjoint, and ends with one that lies beyond them all.
`firsts[position >> bits]` is the first range that stops after the start of that position's stretch of `2 ** bits`
tokens. So a piece costs about two reads from memory, where a search of a million ranges would cost a dozen.
"""

from fastloader_kernels._compile import AnyRowsOut, Ints, IntsOut, MasksOut, RowsOut, Table, lean_kernel
from fastloader_kernels.pieces import Segments

START, STOP, FROM_ROW = range(3)  # the columns of `ranges`


@lean_kernel
def blank_segments(
    ranges: Table,
    firsts: Ints,
    bits: int,
    segments: Segments,
    found: IntsOut,
    numbers: Ints,
    shift: int,
    inputs: RowsOut,
    targets: RowsOut,
    loss_mask: MasksOut,
) -> None:
    """`numbers` has each segment's row number in its sampler. Without `shift`, `inputs` and `targets` are `tokens`.

    A pair is not learned if either of its tokens is blanked. `found` is scratch space, one entry for each segment.
    """
    # Loops of their own, so that the reads of many segments overlap.
    for i in range(len(segments)):
        found[i] = firsts[min(segments[i]["start"] >> bits, len(firsts) - 2)]  # an empty piece may start anywhere
    for i in range(len(segments)):
        found[i] += ranges[found[i], STOP] <= segments[i]["start"]

    for i in range(len(segments)):
        segment, k = segments[i], found[i]
        row, start, length, at = segment["row"], segment["start"], segment["length"], segment["slot"]
        if segment["end"] == at:
            continue
        last = firsts[(start >> bits) + 1] if ranges[k, STOP] <= start else k
        while k < last:
            middle = (k + last) >> 1
            k, last = (middle + 1, last) if ranges[middle, STOP] <= start else (k, middle)
        while ranges[k, START] <= start + length:
            if numbers[i] >= ranges[k, FROM_ROW]:
                low, high = max(ranges[k, START] - start, 0), min(ranges[k, STOP] - start, length + 1)
                as_inputs = inputs[row, at + low : at + min(high, length + 1 - shift)]
                as_targets = targets[row, at + max(low - shift, 0) : at + high - shift]
                unlearned = loss_mask[row, at + max(low - shift, 0) : at + min(high, length) + 1 - shift]
                for j in range(len(as_inputs)):
                    as_inputs[j] = segment["pad_id"]
                for j in range(len(as_targets)):
                    as_targets[j] = segment["pad_id"]
                for j in range(len(unlearned)):
                    unlearned[j] = False
            k += 1


@lean_kernel
def blank_narrow(
    ranges: Table,
    firsts: Ints,
    bits: int,
    segments: Segments,
    found: IntsOut,
    numbers: Ints,
    targets_at: int,
    ids: AnyRowsOut,
    loss_mask: MasksOut,
) -> None:
    """`blank_segments` for rows that `copy_narrow` wrote. Needs `pad_id` to fit their dtype."""
    blank_segments(
        ranges, firsts, bits, segments, found, numbers, int(targets_at > 0), ids, ids[:, targets_at:], loss_mask
    )

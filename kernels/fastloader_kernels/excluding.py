"""Blanks the tokens of excluded documents in rows that are already filled.

`ranges` has a row for each excluded range of tokens, sorted and disjoint, and ends with one that lies beyond them all.
`firsts[position >> bits]` is the first range that stops after the start of that position's stretch of `2 ** bits`
tokens. So a piece costs about two reads from memory, where a search of a million ranges would cost a dozen.
"""

from fastloader_kernels._compile import AnyRowsOut, Ints, IntsOut, MasksOut, RowsOut, Table, lean_kernel
from fastloader_kernels.pieces import Pieces

START, STOP, FROM_ROW = range(3)  # the columns of `ranges`


@lean_kernel
def blank_pieces(
    ranges: Table,
    firsts: Ints,
    bits: int,
    pieces: Pieces,
    found: IntsOut,
    numbers: Ints,
    shift: int,
    inputs: RowsOut,
    targets: RowsOut,
    loss_mask: MasksOut,
) -> None:
    """`numbers` has each row's number in its own sampler. Without `shift`, `inputs` and `targets` are both `tokens`.

    A pair is not learned if either of its tokens is blanked. `found` is scratch space, one entry for each piece.
    """
    # Loops of their own, so that the reads of many pieces overlap.
    for i in range(len(pieces)):
        found[i] = firsts[min(pieces[i]["start"] >> bits, len(firsts) - 2)]  # an empty piece may start anywhere
    for i in range(len(pieces)):
        found[i] += ranges[found[i], STOP] <= pieces[i]["start"]

    at = 0
    for i in range(len(pieces)):
        row, start, length, k = pieces[i]["row"], pieces[i]["start"], pieces[i]["length"], found[i]
        if i and row != pieces[i - 1]["row"]:
            at = 0
        last = firsts[(start >> bits) + 1] if length and ranges[k, STOP] <= start else k
        while k < last:
            middle = (k + last) >> 1
            k, last = (middle + 1, last) if ranges[middle, STOP] <= start else (k, middle)
        while length and ranges[k, START] <= start + length:
            if numbers[row] >= ranges[k, FROM_ROW]:
                low, high = max(ranges[k, START] - start, 0), min(ranges[k, STOP] - start, length + 1)
                as_inputs = inputs[row, at + low : at + min(high, length + 1 - shift)]
                as_targets = targets[row, at + max(low - shift, 0) : at + high - shift]
                unlearned = loss_mask[row, at + max(low - shift, 0) : at + min(high, length) + 1 - shift]
                for j in range(len(as_inputs)):
                    as_inputs[j] = pieces[i]["pad_id"]
                for j in range(len(as_targets)):
                    as_targets[j] = pieces[i]["pad_id"]
                for j in range(len(unlearned)):
                    unlearned[j] = False
            k += 1
        at += length + 1 - shift


@lean_kernel
def blank_narrow(
    ranges: Table,
    firsts: Ints,
    bits: int,
    pieces: Pieces,
    found: IntsOut,
    numbers: Ints,
    targets_at: int,
    ids: AnyRowsOut,
    loss_mask: MasksOut,
) -> None:
    """`blank_pieces` for rows that `copy_narrow` wrote. Needs `pad_id` to fit their dtype."""
    blank_pieces(ranges, firsts, bits, pieces, found, numbers, int(targets_at > 0), ids, ids[:, targets_at:], loss_mask)

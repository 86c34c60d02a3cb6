"""A slow version of `Loader(lengths=)`, from docs/reference/order.md."""


def steps_by_length(slots, lengths, batch_size, drop_remainder=False, first_row=0):
    """An epoch's steps, each as `(length, row numbers)` with -1 for a zero row. Its row `i` fills `slots[i]` slots."""
    sizes = {length: batch_size * lengths[-1] // length for length in lengths}
    steps, waiting = [], {length: [] for length in lengths}
    for row, n_slots in enumerate(slots, first_row):
        length = min(length for length in lengths if length >= n_slots)
        waiting[length].append(row)
        if len(waiting[length]) == sizes[length]:
            steps.append((length, waiting[length]))
            waiting[length] = []
    unfinished = [(length, rows + [-1] * (sizes[length] - len(rows))) for length, rows in waiting.items() if rows]
    return steps if drop_remainder else steps + unfinished

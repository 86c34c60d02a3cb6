"""Builds every cell of the table in docs/reference/combining.md."""

import numpy as np

import fastloader as fl
from helpers import ROOT

SEQ_LEN = 16


def corpus(masked=False):
    lengths = np.random.default_rng(0).integers(3, 15, 80)
    mask = np.arange(lengths.sum()) % 5 > 0 if masked else None
    tokens = fl.Corpus.from_arrays(np.arange(lengths.sum()) % 200, np.cumsum([0, *lengths]), mask)
    return tokens.attach({"weight": np.ones(80, np.float32)}, per="document")


class Own(fl.Wrapper):
    def fill(self, row_numbers, out):
        super().fill(row_numbers, out)


def case(sampler=None, *, wrap=lambda rows: rows, masked=False, loader=(), **options):
    """A sampler with its `options`, a wrapper, and the loader's options. The page says which sampler None means."""
    return {"sampler": sampler, "wrap": wrap, "masked": masked, "loader": dict(loader), "options": options}


ROWS = {
    "Windows": case(fl.Windows),
    "Windows(segments=True)": case(fl.Windows, segments=True),
    "RandomWindows": case(fl.RandomWindows),
    "Packed": case(fl.Packed),
    "Packed(shift=False)": case(fl.Packed, shift=False),
    "Packed(max_segments=m)": case(fl.Packed, max_segments=3),
    "Packed(align=n)": case(fl.Packed, align=4),
    "Padded": case(fl.Padded),
    "Preferences": case(fl.Preferences),
    "Streams": case(fl.Streams, lanes=4),
    "a loss mask": case(masked=True),
    "Mix": case(wrap=lambda rows: fl.Mix({"x": rows, "y": rows}, {"x": 1, "y": 2})),
    "Exclude": case(wrap=lambda rows: fl.Exclude(rows, [3])),
    "Columns": case(wrap=lambda rows: fl.Columns(rows, ["_document"])),
    "PerEpoch": case(wrap=lambda rows: fl.PerEpoch(lambda epoch: rows)),
    "Layout": case(wrap=lambda rows: fl.Layout(rows, "maxtext")),
    "MarkPattern": case(wrap=lambda rows: fl.MarkPattern(rows, [1, 2])),
    "Map": case(wrap=lambda rows: fl.Map(rows, lambda batch, keys: batch, name="same")),
    "your own fill": case(wrap=Own),
    "transform": case(loader={"transform": lambda batch, numbers: batch}),
    "a ramp of batch_size": case(loader={"batch_size": {0: 4, 1: 8}}),
    "skip_rows": case(loader={"skip_rows": [(1, 3)]}),
    "microbatches": case(loader={"microbatches": 2}),
    "balance": case(loader={"balance": True}),
    "compact": case(loader={"compact": True}),
    "lengths": case(fl.Padded, loader={"lengths": [8, SEQ_LEN]}),
}
COLUMNS = {
    "BlockShuffle": case(shuffle=fl.BlockShuffle(block_tokens=64, width=2)),
    "in a Mix": case(wrap=lambda rows: fl.Mix({"a": rows}, {"a": 1})),
    "in Exclude": case(wrap=lambda rows: fl.Exclude(rows, {"x": [5]} if isinstance(rows, fl.Mix) else [5])),
    "in Columns": case(wrap=lambda rows: fl.Columns(rows, ["weight"])),
    "epochs": case(loader={"epochs": 1}),
    "balance": case(loader={"balance": True}),
    "compact": case(loader={"compact": True}),
    "lengths": case(loader={"lengths": [8, SEQ_LEN]}),
    "remaining": case(),
}


def build(row_name, column_name):
    row, column = ROWS[row_name], COLUMNS[column_name]
    sampler = row["sampler"] or (fl.Padded if column_name == "lengths" else fl.Packed)
    rows = column["wrap"](row["wrap"](sampler(corpus(row["masked"]), SEQ_LEN, **row["options"], **column["options"])))
    options = {"batch_size": 4, "output": "numpy", "rank": 0, "world_size": 2, **row["loader"], **column["loader"]}
    loader = fl.Loader(rows, **options)
    loader.batch_at(1)
    if column_name == "remaining":
        loader.remaining(1, source="x" if row_name == "Mix" else None)


def outcome(row, column):
    try:
        build(row, column)
    except fl.FastloaderError:
        return "no"
    except TypeError as error:
        if "unexpected keyword argument 'shuffle'" not in str(error):
            raise
        return "no"
    return "yes"


def test_every_cell_is_true():
    page = (ROOT / "docs/reference/combining.md").read_text()
    lines = [line for line in page.partition("\n## ")[0].splitlines() if line.startswith("|")]
    (_, *header), _, *rows = ([cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines)
    assert header == list(COLUMNS) and [name for name, *_ in rows] == list(ROWS)
    claimed = {
        (name, column): cell.strip("*") for name, *cells in rows for column, cell in zip(header, cells, strict=True)
    }
    assert claimed == {key: outcome(*key) for key in claimed}

"""Reads CSV and TSV."""

import csv
import itertools
from collections.abc import Iterator, Sequence

from fastloader.corpus.spelling import Names
from fastloader.text.readers.base import MAX_RECORD, Fault, OpenInput, Records, Wanted, too_large, unknown_schema
from fastloader.text.readers.text import read_lines

_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 20
_NO_QUOTES = "If quotes are ordinary text in this file, pass format='tsv' (--format tsv)"


def _header(line: str, delimiters: str, wanted: Wanted) -> tuple[str, list[str]]:
    """Parses a header line, and returns the delimiter and the columns. Prefers a delimiter that yields a text field."""
    known, main = Names(wanted.text + wanted.others + wanted.instead[:1]), wanted.text + wanted.instead[:1]
    headers = {d: known.spell([name.strip() for name in next(csv.reader([line], delimiter=d), [])]) for d in delimiters}
    return max(headers.items(), key=lambda item: (not set(item[1]).isdisjoint(main), len(item[1])))


def _may_be_a_title(header: list[str], wanted: Wanted) -> bool:
    return set(header).isdisjoint(wanted.text) or len(list(filter(None, header))) == 1


def _title_fault(first: list[str], later: Sequence[tuple[int, str]], delimiters: str, wanted: Wanted) -> Fault | None:
    """Returns a fault if the first line is a title, and one of the numbered `later` lines is the real header."""
    # A title may itself be a field's name, such as "Text". Then only a line of several plain names is a better header.
    is_usable = not set(first).isdisjoint(wanted.text)
    for number, line in later[:3] if is_usable else later:
        names = list(filter(None, _header(line, delimiters, wanted)[1]))
        is_better = not is_usable or (len(names) > 1 and not any(" " in name for name in names))
        if is_better and not set(names).isdisjoint(wanted.text):
            return Fault("title lines", f"the header seems to be line {number}, {names}. Remove the lines above it")
    return None


def csv_file(infile: OpenInput, wanted: Wanted, given_format: str | None) -> Records:
    """Yields each row as a dict.

    The format "tsv" has tabs and no quoting, and "csv" has quoting. If neither is given, an ambiguous quote is a fault.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))  # `csv` only has this global setting
    # Where delimiters tie, as for a single column, the first wins.
    delimiters = "\t" if given_format == "tsv" else "\t" * (".tsv" in infile.name.lower()[-9:]) + _DELIMITERS

    def numbered_lines() -> Iterator[tuple[int, str]]:
        for line in read_lines(infile, infile.text()):
            if line is None:
                raise too_large()
            yield infile.line, line

    lines = numbered_lines()
    first = next(
        (pair for pair in lines if pair[1].strip(_DELIMITERS + " \n") and not pair[1].startswith("sep=")), None
    )
    if first is None:
        return
    delimiter, header = _header(first[1], delimiters, wanted)
    present = wanted.among(header)
    wanted = wanted._replace(text=(*wanted.text, *wanted.instead[:1]))
    early = list(itertools.islice(lines, _MAX_TITLE_LINES)) if _may_be_a_title(header, wanted) else []
    if (fault := _title_fault(header, early, delimiters, wanted)) or set(header).isdisjoint(wanted.text):
        fault = fault or unknown_schema(header, present.text)
        raise Fault(fault.reason, fault.detail, first[0])
    if repeated := [name for name in present.text + present.others if header.count(name) > 1]:
        raise Fault("unknown schema", f"two columns are named {repeated[0]!r}. Rename one", first[0])

    taken: list[tuple[int, str]] = []  # the lines of the current row

    def noting() -> Iterator[str]:
        for pair in itertools.chain(early, lines):
            taken.append(pair)
            yield pair[1]

    doubts_quotes = delimiter == "\t" and given_format is None
    quoting = csv.QUOTE_NONE if given_format == "tsv" else csv.QUOTE_MINIMAL
    rows = csv.reader(noting(), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    while True:
        taken.clear()
        try:
            row, line = next(rows), taken[0][0]
        except StopIteration:
            return
        except csv.Error as error:  # after a stray quote, we cannot tell where the next record starts
            remedy = f"{_NO_QUOTES}. Otherwise fix the quoting" if doubts_quotes else "Fix the quoting"
            raise Fault("broken CSV", f"{error}. {remedy}", taken[0][0]) from None
        if len(row) < 2 and not "".join(row).strip() and (len(header) > 1 or not row):
            continue
        spanned = (
            [text for _, text in taken if text.strip()] if doubts_quotes and min(len(taken), len(header)) > 1 else []
        )
        if len(spanned) > 1 and all(text.count("\t") == len(header) - 1 for text in spanned):
            detail = f"a quote joins {len(spanned)} lines that each look like a row. {_NO_QUOTES}. If not, format='csv'"
            yield line, Fault("ambiguous quotes", detail)
        elif len(header) > 1 and taken[0][1].lstrip("\ufeff").strip() == first[1].strip():
            yield line, Fault("repeated header", "", harmless=True)  # left by `cat` of several files
        elif len(row) < len(header) or any(row[len(header) :]):
            detail = f"found {len(row)} values for {len(header)} columns. Quote values that contain {delimiter!r}"
            yield line, Fault("broken CSV", detail)
        else:
            yield line, infile.decoding_fault("".join(row), line) or dict(zip(header, row, strict=False))

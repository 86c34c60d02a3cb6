"""The same four texts in each text format that `prepare` reads."""

import csv
import io
import json

TEXTS = ["plain", 'a "quoted", line\nand another', "中文\u2028🙂; x", "<|endoftext|>"]
RECORDS = [{"id": i, "text": value} for i, value in enumerate(TEXTS)]


def as_csv(delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([("id", "text"), *enumerate(TEXTS)])
    return out.getvalue()


CLEAN = {
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "lines.json": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "array.json": json.dumps(RECORDS, indent=1, ensure_ascii=False) + "\n",
    "array.jsonl": json.dumps(RECORDS, indent=1) + "\n",
    "strings.json": json.dumps(TEXTS) + "\n",
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS) + "\n",
    "comma.csv": as_csv(","),
    "semicolon.csv": as_csv(";"),
    "capitals.csv": as_csv(",").replace("id,text", "ID, Text"),
    "tab.tsv": as_csv("\t"),
    "a.txt": "\n===\n".join(TEXTS) + "\n",
}

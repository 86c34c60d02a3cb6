"""Runs the benchmarks, each in a process of its own, and prints their tables. Linux only."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.harness import in_new_process
from benchmarks.suite import NAMES, measure

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; the default is all")
parser.add_argument("--corpus", metavar="FILE", help="your own file of bare uint16 tokens")
parser.add_argument("--text", metavar="FILE", help="your own JSON Lines with a 'text' field, in place of Debian's docs")
parser.add_argument(
    "--scratch",
    metavar="DIR",
    default=Path(tempfile.gettempdir(), "fastloader-benchmarks"),
    type=Path,
    help="for 30 GB of data, on a real disk",
)
parser.add_argument("--targets", action="store_true", help="also compare the figures with the project's own targets")
parser.add_argument("--publish", action="store_true", help="write the results to the docs")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"there is no benchmark {unknown.pop()!r}")

os.environ["FASTLOADER_CACHE_DIR"] = str(options.scratch / "cache")
for name in options.names or NAMES:
    items = in_new_process(measure, name, options.scratch, options.corpus, options.text)
    figures = report.markdown(["measure", "figure"], [[t["what"], t["measured"]] for t in items if "goal" in t])
    print(
        report.tables(items), report.targets(items) if options.targets else figures, sep="\n\n", end="\n\n", flush=True
    )
    if options.publish:
        report.publish(name, items)

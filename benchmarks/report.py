"""Turns results into Markdown and a chart, and puts them in the docs.

A page asks for a table with `<!-- BENCHMARK: the start of its title -->`, and then `<!-- end -->`.
"""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

from benchmarks.harness import duration

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
PACKAGES = (
    "jax grain numba numpy obstore tokenizers tiktoken gigatoken datatrove dask torch torchdata megatron-core litdata "
    "lightbinpack"
)
USUAL, TUNED = ("PyTorch DataLoader", "Grain", "nanoGPT get_batch"), ("DataLoader, tuned collate_fn",)


def machine():
    import jax

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES.split() if name in installed)
    hardware = f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}"
    return f"{hardware}, with JAX on {jax.devices()[0].device_kind}", f"Python {platform.python_version()}, {versions}"


def markdown(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def targets(items):
    rows = [[t["what"], t["goal"], t["measured"], "met" if t["met"] else "**missed**"] for t in items if "goal" in t]
    return markdown(["measure", "target", "measured", ""], rows)


def tables(items):
    return "\n\n".join(f"### {t['title']}\n\n{markdown(t['header'], t['rows'])}" for t in items if "title" in t)


def draw(chart, hardware, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fastloader", "font.size": 9})
    figure, panels = pyplot.subplots(1, len(chart), figsize=(10, 3), sharey=True, layout="constrained")
    names = sorted(last := list(chart.values())[-1], key=last.get, reverse=True)
    for panel, (title, seconds) in zip(panels, chart.items(), strict=True):
        colours = ["#1a66cc" if name == "fastloader" else "#b4bac2" for name in names]
        bars = panel.barh(names, [1 / seconds[name] for name in names], color=colours)
        panel.bar_label(bars, [duration(seconds[name]) for name in names], padding=3)
        panel.set(title=title, xticks=[], xlim=(0, 1.25 / min(seconds.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    figure.supxlabel(f"Batches a second (longer is faster), labelled with the time for one. {hardware}.", size=9)
    figure.savefig(path, metadata={"Date": None})


def _replace(path, marker, text):
    start, end = f"<!-- {marker} -->\n", "<!-- end -->"
    before, _, rest = path.read_text().partition(start)
    path.write_text(f"{before}{start}{text}\n{end}{rest.partition(end)[2]}")


def _speedups(chart, peers):
    """The range over the batch sizes, against the fastest of these peers."""
    ratios = [min(own[name] for name in peers if name in own) / own["fastloader"] for own in chart.values()]
    return f"{min(ratios):.1f}x to {max(ratios):.1f}x"


def _headline(to_jax, to_pytorch, hardware):
    rows = [
        ["JAX arrays", "the fastest of PyTorch's `DataLoader`, Grain and nanoGPT's `get_batch`", to_jax],
        ["PyTorch tensors", "PyTorch's `DataLoader`", to_pytorch],
    ]
    rows = [[*names, _speedups(chart, USUAL), _speedups(chart, TUNED)] for *names, chart in rows]
    header = [
        "output",
        "compared with, as usually written",
        "speed-up",
        "over a `DataLoader` with a tuned `collate_fn`",
    ]
    return (
        "Loading shuffled windows of tokens, in batches from 12 x 1,024 to 256 x 2,048. The data is in the page "
        f"cache,\non {hardware}:\n\n{markdown(header, rows)}"
    )


def publish(name, items):
    """Writes the tables of one benchmark that the page asks for. `windows` also has the chart and the README's part."""
    hardware, versions = machine()
    if name == "windows":
        to_jax, to_pytorch = (item["chart"] for item in items if item.get("chart"))
        draw(to_jax, hardware, ROOT / "docs" / "performance.svg")
        _replace(ROOT / "README.md", "headline", _headline(to_jax, to_pytorch, hardware))
        _replace(PAGE, "machine", f"Measured on {hardware}.\n{versions}.")
    where = "" if f"Measured on {hardware}." in PAGE.read_text() else f", on {hardware}"
    for start in re.findall(f"<!-- {name}: (.*) -->", PAGE.read_text()):
        (table,) = (item for item in items if item.get("title", "").startswith(start))
        text = f"**{table['title']}** (`{name}`{where})\n\n{markdown(table['header'], table['rows'])}"
        _replace(PAGE, f"{name}: {start}", text)

"""Turns results into Markdown and a chart, and puts them in the docs."""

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
HEADLINE = "against the best of PyTorch, Grain and nanoGPT"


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


def _replace(path, text, section="benchmarks"):
    start, end = f"<!-- {section} -->\n", f"\n<!-- /{section} -->"
    before, _, rest = path.read_text().partition(start)
    path.write_text(before + start + text + end + rest.partition(end)[2])


def publish_section(section, items):
    hardware, versions = machine()
    summary = markdown(["measure", "figure"], [[item["what"], item["measured"]] for item in items if "goal" in item])
    if section in ("benchmarks", "accelerator"):
        title = "Ratios and memory" if section == "benchmarks" else "Ratios of placement"
        text = f"Measured on {hardware}.\n{versions}.\n\n{tables(items)}\n\n### {title}\n\n{summary}"
    else:
        text = f"`python -m benchmarks {section}`, on {hardware}.\n\n{tables(items)}\n\n{summary}"
    _replace(PAGE, text, section)


def has_section(name):
    """Whether a benchmark has a part of the page to itself, and so can be published alone."""
    return f"<!-- {name} -->" in PAGE.read_text()


def publish(items):
    hardware, _ = machine()
    draw(next(item["chart"] for item in items if item.get("chart")), hardware, ROOT / "docs" / "performance.svg")
    figures = {item["what"]: item["measured"] for item in items if "goal" in item}
    publish_section("benchmarks", items)
    # The lowest ratio, rounded down, since those at large batches vary widely from run to run.
    lowest = min(float(figure.removesuffix("x")) for what, figure in figures.items() if what.endswith(HEADLINE))
    _replace(
        ROOT / "README.md",
        f"It loads shuffled windows at least {int(lowest)} times as fast as PyTorch's `DataLoader`, Grain or nanoGPT's "
        f"`get_batch`, as they are\nusually written, at batches from 12 x 1,024 to 256 x 2,048 tokens in the page "
        f"cache,\non {hardware}.",
    )

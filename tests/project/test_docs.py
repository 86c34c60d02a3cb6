"""Runs every snippet of the manual, and every example."""

import importlib.util
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import fastloader as fl
from fastloader.cli import main
from helpers import ROOT, command, finish, free_port, write_jsonl, write_track

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNNABLE = r"```(python|sh)\n(.*?)```"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All that the manual speaks of."""
    folder = tmp_path_factory.mktemp("manual")
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    texts = [{"text": text} for path in paths for text in path.read_text().split("\n\n")][:2000]
    for name in "texts", "logs", "tracks", "nanogpt", "HuggingFaceTB/cosmopedia":
        (folder / name).mkdir(parents=True)
    write_jsonl(folder / "texts" / "a.jsonl", texts)
    write_jsonl(folder / "HuggingFaceTB/cosmopedia/a.jsonl", texts)  # stands in for the dataset of that name
    (folder / "HuggingFaceTB/cosmopedia/README.md").write_text(
        "---\nconfigs:\n- config_name: stories\n  data_files: a.jsonl\n---\n"
    )
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    write_jsonl(folder / "chats.jsonl", [{"messages": turns}] * 9)
    shutil.copy(paths[0], folder / "logs" / "a.txt")
    write_track(folder / "tracks", "a", 700)
    fl.prepare(texts[:1000], folder / "data" / "web", tokenizer="bytes")
    fl.prepare(texts[1000:], folder / "data" / "code", tokenizer="bytes")
    shutil.copy(folder / "data" / "web" / "train.bin", folder / "nanogpt")
    fl.prepare(texts, folder / "warm")  # fetches the tokenizer, for commands that then run offline
    return folder


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=str(page.relative_to(ROOT)), marks=[pytest.mark.slow] * ("from torch" in text))
        for page in PAGES
        if re.search(RUNNABLE, text := page.read_text(), re.S)
    ],
)
def test_snippets(page, files, tmp_path, monkeypatch, server):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    shutil.copytree(files / "data", server.root / "my-bucket", dirs_exist_ok=True)
    for name in "endpoint", "access_key_id", "secret_access_key":
        monkeypatch.setenv(f"AWS_{name.upper()}", server.options[name])
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, text in re.findall(RUNNABLE, page.read_text(), re.S):
        if language == "python":
            if "from torch" in text:
                pytest.importorskip("torch")
            exec(compile(text, page.name, "exec"), namespace)
        elif "venv" not in text:  # .ci/run runs the commands that install
            for line in text.splitlines():
                if "hf://" in line and not importlib.util.find_spec("datasets"):
                    continue
                arguments = shlex.split(line.removeprefix("fastloader "))
                if "hf://" in line:  # the libraries read these variables when they are imported
                    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
                    result = command(*arguments, env={**os.environ, **offline})
                    assert result.returncode == 0, result.stderr
                else:
                    assert main(arguments) == 0


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(
            r"\]\(([^)#]+)#?([^)]*)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        ):
            target = page.parent / path
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page.name, anchor)


def test_the_api_page_has_every_export_with_its_real_signature():
    page = " ".join((ROOT / "docs" / "reference" / "api.md").read_text().split()).replace(
        "=Timeline()", f"={fl.Timeline()}"
    )
    for name in fl.__all__:
        value = getattr(fl, name)
        assert value.__doc__
        if name in ("Corpus", "FastloaderError", "Manifest", "Sampler"):
            assert f"`fl.{name}`" in page
        else:
            bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
            assert f"fl.{name}{inspect.Signature(bare)}" in page


def start(name, *args, **env):
    arguments = [sys.executable, ROOT / "docs" / "examples" / name, *map(str, args)]
    return subprocess.Popen(
        arguments, env={**os.environ, **env}, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def losses(process):
    return [float(loss) for loss in re.findall(r"loss (\S+)", finish(process))]


@pytest.mark.parametrize(
    "name, data", [("packed_attention.py", "data/web"), ("recurrent.py", "data/web"), ("raw_files.py", "texts")]
)
@pytest.mark.slow
def test_examples_learn(files, name, data):
    first, *_, last = losses(start(name, files / data))
    assert last < 0.7 * first


@pytest.mark.slow
def test_pretraining_resumes_on_another_mesh_with_the_same_losses(files, tmp_path):
    def run(folder, stop_step, devices, *drops):
        env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        return start(
            "pretrain.py", files / "data/web", files / "data/code", tmp_path / folder, stop_step, *drops, **env
        )

    out = finish(run("whole", 40, 2, "20:1,2,3"))
    whole = [float(loss) for loss in re.findall(r"loss (\S+)", out)]
    assert losses(run("broken", 7, 4)) + losses(run("broken", 40, 1, "20:1,2,3")) == pytest.approx(whole, rel=2e-3)
    val = fl.open_corpus(files / "data/web/val")
    assert f"over {val.n_tokens - val.n_documents} targets" in out and whole[-1] < 0.7 * whole[0]


@pytest.mark.slow
def test_nanogpt_under_two_process_ddp(files):
    pytest.importorskip("torch")
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    a, b = map(losses, [start("nanogpt_ddp.py", files / "data/web", RANK=str(rank), **env) for rank in range(2)])
    assert a != b and a[-1] < 0.7 * a[0] and b[-1] < 0.7 * b[0]

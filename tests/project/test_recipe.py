"""Runs docs/examples/recipe.py: two processes on a bucket, a kill, an exclusion, and a resume on one process."""

import json
import re
import runpy
import signal

import numpy as np
import pytest

import fastloader as fl
from helpers import ROOT, free_port, start_python

EXAMPLES = ROOT / "docs" / "examples"
HOST = """
    import builtins, functools, os, runpy, signal, sys, jax
    from jax._src.lib import _jax as xla  # Gloo would otherwise listen on the address of the host's name
    xla.make_gloo_tcp_collectives = functools.partial(xla.make_gloo_tcp_collectives, hostname="127.0.0.1")
    me, address, example = int(sys.argv.pop()), f"127.0.0.1:{sys.argv.pop()}", sys.argv.pop()
    jax.distributed.initialize(address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate")

    def print_until_killed(*args, **options):
        builtins.print(*args, **options)
        if me == 0 and str(args[0]).startswith("step 13 "):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.path.append(os.path.dirname(example))
    runpy.run_path(example, {"print": print_until_killed}, "__main__")
"""


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def killed_on_two_processes(config, checkpoint):
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo"}
    arguments = config, checkpoint, EXAMPLES / "recipe.py", free_port()
    hosts = [start_python(HOST, *arguments, me, env=env) for me in range(2)]
    try:
        out, err = hosts[0].communicate(timeout=300)
    finally:
        for host in hosts:
            host.kill()
        hosts[1].communicate()
    assert hosts[0].returncode == -signal.SIGKILL, err
    return losses_in(out)


@pytest.mark.slow
def test_a_whole_recipe_survives_a_kill_and_an_exclusion(remote, tmp_path, monkeypatch, capsys):
    pages = [{"text": f"<{i}>" * (5 + i % 7), "score": i % 10} for i in range(600)]
    fl.prepare(pages, remote.folder / "web", tokenizer="bytes", keep=["score"], val=0, test=0)
    fl.prepare([f"x = {i}\n" * 6 for i in range(50)], remote.folder / "code", tokenizer="bytes", val=0, test=0)
    remote.upload()
    config = json.loads((EXAMPLES / "recipe.json").read_text().replace("s3://my-bucket", remote.url))
    config["storage_options"] = remote.options
    (tmp_path / "recipe.json").write_text(json.dumps(config))
    killed = killed_on_two_processes(tmp_path / "recipe.json", tmp_path / "run.npz")
    assert list(killed) == list(range(14))

    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "recipe.py"))
    before = fl.Loader(example["make_rows"](config), 16, output="numpy")
    web = example["make_source"](config, **config["sources"]["web"]).corpus
    scores, spans = web.column("score"), [span for row in before.explain(11) for span in row if span.source == "web"]
    bad = next(span.document for span in spans if scores[span.document] == 9)
    config["exclude"] = {"10": {"web": [bad]}}
    example["train"](config, tmp_path / "run.npz")
    resumed = losses_in(capsys.readouterr().out)
    example["train"](config, tmp_path / "unbroken.npz")
    unbroken = losses_in(capsys.readouterr().out)
    assert list(resumed) == list(range(10, 30)) and killed | resumed == pytest.approx(unbroken, rel=1e-3)
    assert resumed[11] != killed[11] and unbroken[29] < 0.8 * unbroken[0]

    def pages_in(loader, steps):
        """The number of each page that was given, by its text, for each source."""
        rows = loader.sampler.rows(np.arange(16 * steps.start, 16 * steps.stop))
        texts = [web.decode(rows["inputs"][rows["source"] == i].ravel()) for i in range(3)]
        return [{int(n) for n in re.findall(r"<(\d+)><\1><\1>", text)} for text in texts]

    after = fl.Loader(example["make_rows"](config), 16, output="numpy")
    page = int(re.search(r"\d+", web.decode(web.document(bad)[:-1]))[0])
    (web_before, _, best_before), (web_after, _, best_after) = (pages_in(own, range(10, 30)) for own in (before, after))
    assert page in web_before & best_before and (web_after, best_after) == (web_before - {page}, best_before - {page})
    assert {n % 10 for n in web_after} == set(range(3, 10)) and {n % 10 for n in best_after} == {9}
    early, whole = after.usage(20), after.usage(30)
    assert 1.9 < early["code"].epochs <= 2.03 and early["best"].rows == 0 and 0.9 < whole["best"].epochs <= 1.03
    assert after.repeats(30)["best"] == pytest.approx(3 * whole["web"].epochs + whole["best"].epochs)

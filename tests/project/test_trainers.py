"""Layouts in the trainers themselves, with tiny random models. A test is skipped if its trainer is not installed."""

import importlib
import importlib.util
import re
import runpy
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import fastloader as fl
from helpers import ROOT, assert_same, epoch, start_python

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers' warnings are not ours to fix

EXAMPLES, END, N_STEPS = ROOT / "docs" / "examples", 256, 30
# A prompt and its answer. Documents 2i and 2i + 1 share their prompt, so they are a preference pair too.
TEXTS = [(f"{i * i}?", answer) for i in range(12) for answer in (" yes", " no!" + "!" * (i % 3))]
DOCUMENTS = [np.array([*(prompt + answer).encode(), END]) for prompt, answer in TEXTS]
MASKS = [np.arange(len(ids)) >= len(prompt) for ids, (prompt, _) in zip(DOCUMENTS, TEXTS, strict=True)]
# The same documents, each in a row of its own, made without fastloader.
TOKENS, LEARNED = (np.stack([np.pad(row, (0, 16 - len(row))) for row in rows]) for rows in (DOCUMENTS, MASKS))
POSITIONS = np.tile(np.arange(16), (len(TOKENS), 1))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    fl.write_corpus(folder, zip(DOCUMENTS, MASKS, strict=True))
    return folder


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path_factory):
    """Compiling and spinning threads would cost far more than training. A child shares what it compiles."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # first, since its import reads the variable
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = {
        "jax_disable_most_optimizations": True,
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in options}
    for name, value in options.items():
        monkeypatch.setenv(name.upper(), str(value))
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def example(trainer):
    for package in {"tunix": ["tunix"], "huggingface": ["transformers", "accelerate"]}[trainer]:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    return importlib.import_module(f"tune_{trainer}")


def packed(data, trainer):
    return fl.Layout(fl.Packed(fl.open_corpus(data / "train"), 64, shift=trainer == "maxtext"), trainer)


def losses_in(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", text)}


def tunix_logits(model, tokens):
    causal = np.tril(np.ones((len(tokens), 16, 16), bool))
    return jax.jit(lambda model: model(tokens, POSITIONS, None, causal)[0])(model)


def huggingface_logits(model, tokens):
    return model(importlib.import_module("torch").tensor(tokens)).logits.detach().numpy()


def log_probabilities(logits):
    """Of each learned token of `TOKENS` from the second on, and 0 for the others."""
    logits = np.asarray(logits, np.float64)
    logits = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    return np.take_along_axis(logits[:, :-1], TOKENS[:, 1:, None], -1)[..., 0] * LEARNED[:, 1:]


def unpacked_loss(logits):
    return -log_probabilities(logits).sum() / LEARNED.sum()


def loss_in_tunix(tuning, model, rows):
    trainer = tuning.PeftTrainer(model, tuning.optax.sgd(0), tuning.TrainingConfig(eval_every_n_steps=1))
    return float(jax.jit(lambda model: trainer.loss_fn(model, **tuning.with_attention_mask(epoch(rows))))(model))


def loss_in_huggingface(tuning, model, rows):
    trainer = tuning.PackedTrainer(model, tuning.transformers.TrainingArguments(report_to="none"))
    batch = fl.Loader(rows, rows.rows_per_epoch + 1, epochs=1, output="torch").batch_at(0)  # with one row to fill it
    return trainer.compute_loss(model, batch).item()


# Runs an example, and dies without warning a few steps after its checkpoint of step 10.
KILLED = """
    import os, runpy, signal, sys

    def dying_print(text, **options):
        print(text, **options)
        if text.startswith("step 13 "):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], {"print": dying_print}, "__main__")
"""


@pytest.mark.parametrize(
    "trainer, logits_of, loss_of, kind, batches_per_step",
    [
        ("tunix", tunix_logits, loss_in_tunix, "PeftTrainer", 1),
        ("huggingface", huggingface_logits, loss_in_huggingface, "PackedTrainer", 2),
    ],
    ids=["tunix", "huggingface"],
)
def test_tuning(data, tmp_path, capsys, monkeypatch, trainer, logits_of, loss_of, kind, batches_per_step):
    """One test for each trainer, because starting one takes most of the time."""
    tuning, seen, rows = example(trainer), [], packed(data, trainer)
    monkeypatch.chdir(tmp_path)
    with start_python(KILLED, tuning.__file__, data, "saved", N_STEPS) as process:
        out, errors = process.communicate()
    assert process.returncode == -signal.SIGKILL, errors

    # The resumed run takes the batches of an unbroken one, and so repeats the losses of the steps that were lost.
    prepare = getattr(tuning, kind)._prepare_inputs
    with mock.patch.object(
        getattr(tuning, kind), "_prepare_inputs", lambda t, b: seen.append(dict(b)) or prepare(t, b)
    ):
        model = tuning.main(data, "saved", N_STEPS)
    unbroken = list(fl.Loader(rows, tuning.BATCH_SIZE, stop_step=N_STEPS * batches_per_step, output="numpy"))
    assert_same(seen, unbroken[10 * batches_per_step :])
    killed, resumed = losses_in(out), losses_in(capsys.readouterr().out)
    assert [resumed[step] for step in (12, 13)] == pytest.approx([killed[step] for step in (12, 13)], rel=1e-4)

    # The model has learned to stop, and a packed batch gives the loss of its documents one by one.
    logits = np.asarray(logits_of(model, TOKENS))
    assert all(logits[i, len(DOCUMENTS[i]) - 2].argmax() == END for i in range(0, len(DOCUMENTS), 2))
    assert loss_of(tuning, model, rows) == pytest.approx(unpacked_loss(logits), rel=1e-4)


def causal_attention(q, k, v, causal=True, softmax_scale=None):
    """What `flash_attn_func` computes, for `[rows, slots, heads, size]`."""
    attend = importlib.import_module("torch.nn.functional").scaled_dot_product_attention
    return attend(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, scale=softmax_scale).transpose(1, 2)


def ragged_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=True, softmax_scale=None, **_):
    """What `flash_attn_varlen_func` computes."""
    parts = zip(*(x.split(cu_seqlens_q.diff().tolist()) for x in (q, k, v)), strict=True)
    return importlib.import_module("torch").cat(
        [causal_attention(*(x[None] for x in part), causal, softmax_scale)[0] for part in parts]
    )


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"])
def test_hugging_face_keeps_documents_apart_under_every_attention(data, attention, monkeypatch):
    """FlashAttention needs a GPU, so its two kernels are imitated. The real code chooses between them."""
    tuning = example("huggingface")
    kernels = causal_attention, ragged_attention, None, None, None
    monkeypatch.setattr("transformers.modeling_flash_attention_utils._lazy_imports", lambda *_, **__: kernels)
    model, rows = tuning.make_model(), packed(data, "huggingface")
    torch = importlib.import_module("torch")
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for weights in model.model.layers[0].self_attn.parameters():
            weights *= 20  # so that attending to another document shows in the loss
        expected = unpacked_loss(huggingface_logits(model, TOKENS))
        model.config._attn_implementation = attention
        assert loss_in_huggingface(tuning, model, rows) == pytest.approx(expected, rel=1e-5)
        if "flash" in attention:  # the rows as they come would not do
            loss = model(**fl.Loader(rows, rows.rows_per_epoch, output="torch").batch_at(0)).loss.item()
            assert loss != pytest.approx(expected, rel=1e-4)


def test_tunix_dpo_scores_each_answer_as_it_would_alone(data):
    tuning = example("tunix")
    from tunix.sft.dpo.dpo_trainer import DPOTrainer, DPOTrainingConfig

    model, pairs = tuning.make_model(), fl.Preferences(fl.open_corpus(data / "train"), 16)
    trainer = DPOTrainer(model, model, tuning.optax.sgd(0), DPOTrainingConfig(eval_every_n_steps=1))
    scored = trainer._prepare_inputs(epoch(fl.Layout(pairs, "tunix")))
    alone = log_probabilities(tunix_logits(model, TOKENS)).sum(1)
    documents = [[span.document for span in pairs.spans(row)] for row in range(pairs.rows_per_epoch)]
    np.testing.assert_allclose(
        np.stack([scored.ref_chosen_logps, scored.ref_rejected_logps], 1), alone[documents], 1e-4
    )


def test_maxtext_gives_a_packed_batch_the_loss_of_its_documents(data, tmp_path, monkeypatch):
    monkeypatch.setenv("DECOUPLE_GCLOUD", "TRUE")  # so that it makes no cloud client
    maxtext = pytest.importorskip("maxtext")
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train.train import loss_fn
    from maxtext.utils import model_creation_utils

    sizes = {"emb_dim": 32, "mlp_dim": 64, "num_decoder_layers": 1, "num_query_heads": 2, "num_kv_heads": 2}
    config = pyconfig.initialize(
        ["", str(Path(maxtext.__file__).parent / "configs" / "base.yml")],
        **{f"base_{name}": size for name, size in sizes.items()},
        **dict.fromkeys(("enable_checkpointing", "enable_dropout", "enable_goodput_recording", "log_config"), False),
        run_name="test",
        base_output_directory=str(tmp_path),
        skip_jax_distributed_system=True,
        head_dim=16,
        vocab_size=END + 1,
        max_target_length=64,
        per_device_batch_size=24,
        attention="dot_product",
        dtype="float32",
    )
    model = model_creation_utils.from_config(
        config, jax.devices()[:1], rngs=importlib.import_module("flax.nnx").Rngs(0)
    )
    loss, _ = loss_fn(model, config, epoch(packed(data, "maxtext")), None, None, is_train=False)
    logits = model(TOKENS, POSITIONS, np.ones_like(TOKENS), enable_dropout=False)
    assert float(loss) == pytest.approx(unpacked_loss(logits), rel=1e-5)


# Runs the MaxText example, in which the training batch of step `FAIL_AT` cannot be built.
WATCHED = """
    import os, runpy, sys
    import fastloader as fl

    def watch(batch, rows):
        if rows[0] // len(rows) == int(os.environ["FAIL_AT"]):
            raise OSError("the bucket is gone")
        return batch

    class Loader(fl.Loader):
        def __init__(self, *args, **options):
            super().__init__(*args, transform=None if "epochs" in options else watch, **options)

    fl.Loader, sys.argv = Loader, sys.argv[1:]
    runpy.run_path(sys.argv[0], {}, "__main__")
"""


@pytest.mark.slow
def test_maxtext_trains_evaluates_fails_loudly_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("DECOUPLE_GCLOUD", "TRUE")  # so that it makes no cloud client
    base = Path(pytest.importorskip("maxtext").__file__).parent / "configs" / "base.yml"
    fl.prepare([f"{i} times {i} is {i * i}." * (1 + i % 3) for i in range(400)], tmp_path / "data", tokenizer="bytes")
    settings = (
        "base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=1 base_num_query_heads=2 base_num_kv_heads=2 "
        "head_dim=16 vocab_size=257 max_target_length=64 per_device_batch_size=2 attention=dot_product dtype=float32 "
        "skip_jax_distributed_system=True enable_goodput_recording=False monitor_goodput=False log_config=False "
        "enable_tensorboard=False dataset_type=synthetic steps=8 checkpoint_period=3 async_checkpointing=False "
        f"eval_interval=4 eval_steps=9 learning_rate=0.01 base_output_directory={tmp_path}"
    )

    def run(name, fail_at):
        arguments = EXAMPLES / "train_maxtext.py", tmp_path / "data", base, f"run_name={name}", *settings.split()
        env = {"FAIL_AT": str(fail_at), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        with start_python(WATCHED, *arguments, env=env) as process:
            text = "".join(process.communicate())
        losses = re.findall(r"completed step: (\d+),.*? loss: ([\d.]+)", text)
        return process.returncode, {int(step): float(loss) for step, loss in losses}, text

    status, whole, text = run("whole", -1)
    assert status == 0 and list(whole) == list(range(8)) and whole[7] < whole[0], text
    assert len(re.findall(r"Completed eval after train step", text)) == 2
    status, _, text = run("broken", 5)
    assert status == 1 and "the bucket is gone" in text
    status, resumed, text = run("broken", -1)
    assert status == 0 and resumed == pytest.approx({step: whole[step] for step in range(4, 8)}), text


@pytest.mark.slow
def test_the_dpo_example_learns(data, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dpo.py", str(data)])
    runpy.run_path(str(EXAMPLES / "dpo.py"))
    losses = losses_in(capsys.readouterr().out)
    assert losses[0] == pytest.approx(np.log(2), abs=1e-4) and losses[40] < 0.3 * losses[0]

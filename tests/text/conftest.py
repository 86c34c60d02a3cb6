import pytest

import fastloader as fl
from chat_helpers import CONTROLS, TEMPLATE, write_tokenizer


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"), CONTROLS, chat_template=TEMPLATE)
    return {"tokenizer": folder, "chat": True}


@pytest.fixture
def run(tmp_path):
    def run(inputs, **options):
        run.manifest = fl.prepare(inputs, tmp_path / "out", **{"val": 0, "test": 0, "overwrite": True} | options)
        return fl.open_corpus(tmp_path / "out" / "train")

    return run

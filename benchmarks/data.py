"""The inputs of the benchmarks, made once in a scratch folder."""

import functools
import gzip
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

import fastloader as fl

CORPUS_TOKENS = 1 << 29  # 1 GiB
TRANSFORMERS = ["transformers==5.27.1", "tokenizers==0.23.3", "safetensors==0.8.0"]
DOCUMENTATION = r"linux-doc-[\d.]+", r"python3\.\d+-doc"
LARGE_TEXT_BYTES = 500_000_000


class Data:
    def __init__(self, folder, corpus=None, text=None):
        self.folder, self._corpus, self._text = Path(folder), corpus, text
        self.folder.mkdir(parents=True, exist_ok=True)

    def debian_packages(self, *patterns):
        """Unpacks the latest package that matches each pattern into one folder."""
        names = subprocess.run(["apt-cache", "pkgnames"], capture_output=True, text=True, check=True).stdout.split()
        packages = [
            max((name for name in names if re.fullmatch(pattern, name)), key=lambda name: (len(name), name))
            for pattern in patterns
        ]
        (folder := self.folder / "debian").mkdir(exist_ok=True)
        subprocess.run(["apt-get", "download", *packages], cwd=folder, check=True, capture_output=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, folder], check=True)
        return folder

    @functools.cached_property
    def text(self):
        """JSON Lines of real documents, no two alike."""
        if self._text:
            return Path(self._text)
        if not (path := self.folder / "text.jsonl").exists():
            documents, folder = {}, self.debian_packages(*DOCUMENTATION)
            for file in sorted(folder.rglob("*")):
                if file.is_file() and file.name.endswith((".txt", ".txt.gz", ".rst.gz", ".yaml.gz")):
                    raw = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
                    documents[raw.decode(errors="replace").strip()] = None
            lines = [json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents if text]
            path.write_text("".join(lines[i] for i in np.random.default_rng(0).permutation(len(lines))))
            shutil.rmtree(folder)
        return path

    @functools.cached_property
    def large_text(self):
        """`text`, with source files of Linux added until there are 500 MB."""
        if self._text:
            return self.text
        if not (path := self.folder / "large.jsonl").exists():
            lines = dict.fromkeys(self.text.read_bytes().splitlines(keepends=True))
            size, folder = (
                sum(len(json.loads(line)["text"].encode()) for line in lines),
                self.debian_packages(r"linux-source-[\d.]+"),
            )
            with tarfile.open(next(folder.rglob("linux-source-*.tar.xz")), "r|xz") as archive:
                for member in archive:
                    # Larger files are generated tables.
                    if member.isfile() and member.name.endswith((".c", ".h")) and member.size < 1 << 18:
                        text = archive.extractfile(member).read().decode(errors="replace").strip()
                        line = json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n"
                        if text and line not in lines:
                            lines[line], size = None, size + len(text.encode())
                    if size >= LARGE_TEXT_BYTES:
                        break
            listed = list(lines)
            path.write_bytes(b"".join(listed[i] for i in np.random.default_rng(0).permutation(len(listed))))
            shutil.rmtree(folder)
        return path

    @functools.cached_property
    def large_inputs(self):
        """That text in each format. An archive cannot be divided among workers, so those are eight files each."""
        folder = self.folder / f"inputs-{self.large_text.stat().st_size}"
        if not (folder / "text.parquet").exists():
            lines = self.large_text.read_bytes().splitlines(keepends=True)
            for suffix, codec in ("jsonl", None), ("jsonl.gz", "gzip"), ("jsonl.zst", "zstd"):
                (folder / suffix).mkdir(parents=True, exist_ok=True)
                for i in range(8):
                    data = b"".join(lines[len(lines) * i // 8 : len(lines) * (i + 1) // 8])
                    (folder / suffix / f"{i}.{suffix}").write_bytes(
                        pyarrow.Codec(codec, 3).compress(data) if codec else data
                    )
            table = pyarrow.table({"text": [json.loads(line)["text"] for line in lines]})
            pyarrow.parquet.write_table(table, folder / "text.parquet", 500)
        return {
            "one JSON Lines file": self.large_text,
            "8 JSON Lines files": folder / "jsonl",
            "8 gzip files": folder / "jsonl.gz",
            "8 zstd files": folder / "jsonl.zst",
            "one Parquet file": folder / "text.parquet",
        }

    @functools.cached_property
    def real(self):
        """That text in GPT-2 tokens."""
        if not (self.folder / "real" / "manifest.json").exists() or self._text:
            fl.prepare(self.text, self.folder / "real", val=0, test=0, overwrite=True)
        return fl.open_corpus(self.folder / "real")

    @functools.cached_property
    def path(self):
        """A file of bare uint16 tokens: the user's, or the real tokens repeated, with a Megatron index."""
        if self._corpus:
            return Path(self._corpus)
        if not (self.folder / "corpus.idx").exists():
            repeats = -(-CORPUS_TOKENS // self.real.n_tokens)
            np.tile(self.real.tokens(0, self.real.n_tokens), repeats).tofile(self.folder / "corpus.bin")
            write_megatron_index(self.folder / "corpus.idx", np.tile(self.real.document_lengths, repeats))
        return self.folder / "corpus.bin"

    @functools.cached_property
    def transformers_env(self):
        """Variables for a peer's process that needs `tokenizers` below 1.0, as transformers and datatrove do."""
        target = self.folder / "environments" / "-".join(TRANSFORMERS).replace("==", "-")
        if not (target / "installed").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
            subprocess.run([*pip, "--upgrade", "--target", target, *TRANSFORMERS], check=True)
            (target / "installed").touch()
        paths = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
        return os.environ | {"PYTHONPATH": paths, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1"}

    def tokens(self):
        return np.asarray(np.memmap(self.path, np.uint16, "r"))

    def warm(self):
        with self.path.open("rb") as file:
            while file.read(1 << 24):
                pass

    def corpus(self, **options):
        self.warm()
        return fl.open_corpus(self.path, dtype="uint16", eos_id=50256, **options)

    def sparse(self, name, n_tokens):
        with (path := self.folder / name).open("wb") as file:
            file.truncate(2 * n_tokens)
        return path


def write_megatron_index(path, lengths):
    with path.open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(lengths) + 1))
        for array in lengths.astype(np.int32), 2 * (np.cumsum(lengths) - lengths), np.arange(len(lengths) + 1):
            file.write(array.tobytes())

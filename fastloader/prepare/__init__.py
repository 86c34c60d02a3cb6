"""Reads text records, tokenizes them and writes a corpus."""

from fastloader.prepare.from_tokens import write_corpus
from fastloader.prepare.pipeline import prepare

__all__ = ["prepare", "write_corpus"]

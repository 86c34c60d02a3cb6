"""Reads text records, tokenizes them and writes a corpus."""

from fastloader.prepare.pipeline import prepare
from fastloader.prepare.tokens import write_corpus

__all__ = ["prepare", "write_corpus"]

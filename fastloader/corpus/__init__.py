"""From files to tokens and documents."""

from fastloader.corpus.base import Corpus
from fastloader.corpus.manifest import Manifest
from fastloader.corpus.opening import open_corpus

__all__ = ["Corpus", "Manifest", "open_corpus"]

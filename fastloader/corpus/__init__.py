"""From positions in a corpus to its tokens and documents. It knows nothing of rows."""

from fastloader.corpus.base import Corpus, concatenate, contents_of
from fastloader.corpus.contents import Contents
from fastloader.corpus.manifest import Manifest
from fastloader.corpus.open.opening import open_corpus

__all__ = ["Contents", "Corpus", "Manifest", "concatenate", "contents_of", "open_corpus"]

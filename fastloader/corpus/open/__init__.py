"""Opens token files as a corpus, and checks that they belong together."""

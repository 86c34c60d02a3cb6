"""Finds, reads and writes files on a disk, in a bucket or on the Hugging Face Hub. It knows nothing of tokens.

`paths` parses what users type, and `listing` expands it to files. Each file is read through `file.File`, which `local`,
`remote` and `hub` implement. `folders` writes, and `cache` keeps what was derived from files.
"""

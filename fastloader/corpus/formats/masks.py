"""OLMo's fine-tuning masks: `labels_mask_part_0.npy`, a bare byte a token, beside `token_ids_part_0.npy`."""

from fastloader.io.paths import AnyFile, AnyPath, sidecar

_TOKENS, _MASK = "token_ids", "labels_mask"


def _renamed(path: AnyPath, old: str, new: str) -> AnyPath | None:
    name = path.name
    return path.parent / name.replace(old, new) if old in name and name.endswith(".npy") else None


def path_of_mask(tokens: AnyPath) -> AnyPath | None:
    return _renamed(tokens, _TOKENS, _MASK)


def path_of_tokens(mask: AnyPath) -> AnyPath | None:
    """Returns the token file that a mask belongs to, or None if the path is not named like a mask."""
    return _renamed(mask, _MASK, _TOKENS)


def mask_beside(file: AnyFile) -> AnyFile | None:
    return sidecar(path) if (path := path_of_mask(file.path)) else None

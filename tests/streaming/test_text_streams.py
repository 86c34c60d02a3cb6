import itertools
import os
import threading

import grain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
import reference
from helpers import assert_resumes, refuses, take

texts = st.text("ab  \t\n.,é中🙂", max_size=40)
TEXTS = ["One, two  three.\n", "", "中文中文中文🙂 é x", "end"]


def shards(folder, contents):
    paths = [folder / f"part{i}.txt" for i in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return paths


def test_resolve_shards(tmp_path):
    for name in "s10.txt", "s2.txt", "s1.txt", "z[1].txt":
        (tmp_path / name).touch()
    found = fl.resolve_shards(["s*.txt", "z[1].txt", tmp_path / "s2.txt", "./s2.txt"], root=tmp_path)
    assert found == [tmp_path / name for name in ("z[1].txt", "s2.txt", "s1.txt", "s10.txt")]
    for missing in "gone.txt", "x*.txt":
        with refuses(FileNotFoundError, missing):
            fl.resolve_shards(["s1.txt", missing], root=tmp_path)


@settings(max_examples=200)
@given(
    st.lists(texts.map(str.encode) | st.binary(max_size=20), min_size=1, max_size=4), st.integers(1, 9), st.booleans()
)
def test_chunks_join_to_the_exact_bytes(tmp_path_factory, contents, size, prefetch):
    chunks = list(fl.TextChunks(shards(tmp_path_factory.mktemp("text"), contents), chunk_bytes=size, prefetch=prefetch))
    assert [chunk.shard for chunk in chunks if chunk.ends_shard] == list(range(len(contents)))
    for shard, group in itertools.groupby(chunks, lambda chunk: chunk.shard):
        _, data, ends = zip(*group, strict=True)
        assert b"".join(data) == contents[shard] and ends[-1] and max(map(len, data)) <= max(size, 4)
        assert "".join(part.decode(errors="ignore") for part in data) == contents[shard].decode(errors="ignore")


def test_start_offset_moves_to_a_character_and_holds_for_one_pass(tmp_path):
    paths, whole = shards(tmp_path, TEXTS), "".join(TEXTS).encode()
    for offset in range(len(whole) + 1):
        expected = whole[offset:].decode(errors="ignore").encode()
        assert b"".join(chunk.data for chunk in fl.TextChunks(paths, chunk_bytes=5, start_offset=offset)) == expected
        looped = take(fl.TextChunks(paths, start_offset=offset, loop=True), 12)
        assert b"".join(chunk.data for chunk in looped).startswith(expected + whole * 2)
    with refuses(ValueError, "start_offset", len(whole)):
        fl.TextChunks(paths, start_offset=len(whole) + 1)
    with refuses(ValueError, "empty"):
        fl.TextChunks(paths[1], loop=True)


def test_prefetch_reads_one_ahead_passes_errors_on_and_closes_at_once(tmp_path, monkeypatch):
    (path,) = shards(tmp_path, ["0123456789"])
    chunks = iter(fl.TextChunks(path, chunk_bytes=2))
    next(chunks)
    chunks._ahead.result()
    os.truncate(path, 1)
    assert next(chunks).data == b"23"
    state = chunks.get_state()
    with refuses(OSError, "part0.txt"):
        next(chunks)
    assert chunks.get_state() == state

    dataset, release, reads = fl.TextChunks(shards(tmp_path, ["0123456789"]), chunk_bytes=2), threading.Event(), []
    read = dataset._reader.read
    monkeypatch.setattr(dataset._reader, "read", lambda at: (at.offset and reads.append(release.wait(60)), read(at))[1])
    with iter(dataset) as chunks:
        next(chunks)
    assert reads == []  # closed while the read still hangs
    release.set()


@settings(max_examples=300)
@given(texts, st.integers(4, 12), st.integers(1, 9))
def test_spans_equal_their_definition_in_any_chunks(text, limit, size):
    atomizer, data = fl.SpanAtomizer(limit), text.encode()
    packets = [packet for at in range(0, len(data), size) for packet in atomizer.encode_bytes(data[at : at + size])]
    packets += atomizer.encode_bytes(b"", flush=True)
    assert [packet.payload for packet in packets] == reference.spans(text, limit)
    assert all(data[packet.start : packet.end] == packet.payload for packet in packets)


@given(st.lists(st.sampled_from(b"a \x80\xbf\xc3\xe4\xf0\xff"), max_size=60).map(bytes), st.integers(4, 7))
def test_spans_of_invalid_bytes_are_lossless_and_capped(data, limit):
    atomizer = fl.SpanAtomizer(limit)
    whole = atomizer.encode_bytes(data, flush=True)
    singly = atomizer.encode_bytes(b"", reset=True) + [p for byte in data for p in atomizer.encode_bytes(bytes([byte]))]
    assert singly + atomizer.encode_bytes(b"", flush=True) == whole
    assert b"".join(p.payload for p in whole) == data and all(0 < len(p.payload) <= limit for p in whole)


@given(st.lists(texts, min_size=1, max_size=4), st.integers(1, 30), st.integers(4, 12), st.integers(1, 7))
def test_pairs_and_batches_run_across_shards(tmp_path_factory, contents, size, limit, batch_size):
    chunks = fl.TextChunks(shards(tmp_path_factory.mktemp("text"), contents), chunk_bytes=size)
    expected = list(itertools.pairwise(span for text in contents for span in reference.spans(text, limit)))
    assert [(a.payload, b.payload) for a, b in fl.PacketPairs(chunks, fl.SpanAtomizer(limit))] == expected
    rows = [
        (bytes(x), int(n), bytes(y), int(m))
        for batch in fl.PacketBatches(chunks, batch_size, max_span_bytes=limit)
        for x, y, n, m in zip(
            *(batch[k] for k in ("inputs", "targets", "input_lengths", "target_lengths")), strict=True
        )
    ]
    expected += [(b"", b"")] * (-len(expected) % batch_size)
    assert rows == [(x.ljust(limit, b"\0"), len(x), y.ljust(limit, b"\0"), len(y)) for x, y in expected]


class Words:
    """An atomizer with no state to save."""

    def reset(self):
        self.held = b""

    def encode_bytes(self, data, reset=False, flush=False):
        *words, self.held = (self.held + data + b" " * flush).split(b" ")
        return [word.decode() for word in words if word]


def test_pairs_of_any_atomizer_with_recent_packets_and_stats(tmp_path):
    pairs = fl.PacketPairs(fl.TextChunks(shards(tmp_path, ["a b", "c"]), loop=True), Words(), recent=3)
    assert take(pairs, 4) == [("a", "b"), ("b", "c"), ("c", "a"), ("a", "b")]
    assert pairs.recent_packets() == ["c", "a", "b"] and pairs.recent_pairs() == [("c", "a"), ("a", "b")]
    assert pairs.stats() == {"bytes_seen": 7, "packets_seen": 5, "shard": 0, "epoch": 1}
    with refuses(ValueError, "no packet"):
        next(iter(fl.PacketPairs(fl.TextChunks(shards(tmp_path, ["  "]), loop=True), Words())))
    with refuses(TypeError, "encode_bytes"):
        fl.PacketPairs([], object())


@pytest.mark.parametrize("size", [1, 7, 100])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda chunks: chunks,
        lambda chunks: fl.PacketPairs(chunks, fl.SpanAtomizer(6)),
        lambda chunks: fl.PacketPairs(chunks, Words()),
        lambda chunks: fl.PacketBatches(chunks, 3, max_span_bytes=6),
    ],
)
def test_restoring_at_every_step(tmp_path, size, wrap):
    def make(contents=TEXTS, **options):
        return wrap(
            fl.TextChunks(shards(tmp_path, contents) if contents != TEXTS else paths, chunk_bytes=size, **options)
        )

    paths = shards(tmp_path, TEXTS)
    assert_resumes(lambda: make().map(repr))
    assert_resumes(lambda: make(loop=True, start_offset=3).map(repr), 40)
    grain.experimental.assert_equal_output_after_checkpoint(make())
    state = iter(make()).get_state()
    with refuses(ValueError, "shards"):
        iter(make([text.upper() for text in TEXTS])).set_state(state)


def test_tokenized_documents_take_strip_and_bos_and_name_another_world_size():
    def stream(**options):
        return fl.TokenizedDocuments([{"text": " a\n"}] * 4, tokenizer="bytes", **options)

    assert next(iter(stream(strip=False, bos=True))).tolist() == [256, 32, 97, 10, 256]
    for name, value in ("strip", False), ("bos", True):
        with refuses(ValueError, name):
            iter(stream(**{name: value})).set_state(iter(stream()).get_state())
    with refuses(TypeError, "bos", "'<x>'"):
        stream(bos="<x>")
    state = iter(fl.pack_stream(stream(rank=3, world_size=4), 4, 1)).get_state()
    with refuses(ValueError, "world_size was 4 but is 2", "prepare"):
        iter(fl.pack_stream(stream(world_size=2), 4, 1)).set_state(state)

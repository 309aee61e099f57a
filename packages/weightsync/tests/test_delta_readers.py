"""Checkpoints and deltas as users' files: oddly saved, damaged, and past the limits."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from weightsync_kit import (
    CHECKSUMS,
    ENCODINGS,
    INDEX,
    SHARD,
    Run,
    edit_json,
    publish_frames,
    save,
    weights,
)

from splitrig.weightsync import (
    DeltaError,
    _checkpoint,
    checkpoint_digests,
    inspect_delta,
    pull,
    write_delta,
)

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
encodings = st.sampled_from(ENCODINGS)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def write_shard(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_exact_or_refused(run):
    try:
        run.pull(1)
    except DeltaError:
        run.assert_at(0)


@seeded
@given(
    st.dictionaries(
        st.text(min_size=1, max_size=8),
        st.lists(st.tuples(st.integers(0, 255), st.sampled_from([0, 0, 1, 255])), max_size=20),
        min_size=2,
        max_size=4,
    ),
    encodings,
    st.sampled_from(list(CHECKSUMS)),
)
def test_any_change_to_any_tensors_arrives(pairs, encoding, checksum):
    old = {name: np.array([a for a, _ in it], np.uint8) for name, it in pairs.items()}
    new = {name: np.array([a ^ b for a, b in it], np.uint8) for name, it in pairs.items()}
    with tempfile.TemporaryDirectory() as root:
        run = Run(Path(root), 0, first=old)
        run.tensors.append(new)
        write_delta(run.base, save(run.export(1), new), run.source, 1, encoding, checksum)
        run.pull(1)


@seeded
@given(encodings, st.sampled_from([SHARD, SHARD, INDEX, "unchanged.json"]), st.randoms())
def test_damaged_bytes_in_a_delta_never_give_wrong_weights(encoding, name, random):
    with tempfile.TemporaryDirectory() as root:
        run = Run(Path(root), 1, encoding=encoding)
        run.pull(0)
        path = run.published(1) / name
        data = bytearray(path.read_bytes())
        start, length = random.randrange(len(data)), random.randint(1, 8)
        data[start : start + length] = random.randbytes(random.choice([length, length, 0, 9]))
        path.write_bytes(data)
        assert_exact_or_refused(run)


@seeded
@given(st.sampled_from([INDEX, "unchanged.json", "record"]), json_values, st.randoms())
def test_any_value_anywhere_in_the_json_never_gives_wrong_weights(name, value, random):
    def replace_one(node):
        key = random.choice(list(node))
        if isinstance(node[key], dict) and random.random() < 0.7:
            replace_one(node[key])
        else:
            node[key] = value

    with tempfile.TemporaryDirectory() as root:
        run = Run(Path(root), 1)
        run.pull(0)
        record = run.local / ".weight_sync/splitrig.json"
        edit_json(record if name == "record" else run.published(1) / name, replace_one)
        assert_exact_or_refused(run)


@seeded
@given(st.sampled_from(["dtype", "shape", "data_offsets", None]), json_values)
def test_any_header_entry_is_read_or_refused(key, value):
    entry = {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}
    with tempfile.TemporaryDirectory() as root:
        write_shard(
            Path(root, "a.safetensors"), {"w": entry | {key: value} if key else value}, b"ab"
        )
        try:
            found = checkpoint_digests(root)
        except DeltaError:
            return
    assert found == {"w": CHECKSUMS["xxh3-128"](b"ab")}


def test_a_delta_whose_index_lost_its_metadata_is_no_full_checkpoint(tmp_path):
    run = Run(tmp_path, 1)
    run.pull(0)
    edit_json(run.published(1) / INDEX, lambda index: index.pop("metadata"))
    with pytest.raises(DeltaError, match="has no delta_encoding"):
        run.pull(1)
    run.assert_at(0)


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16"])
def test_indexes_as_windows_saves_them(tmp_path, codec):
    run = Run(tmp_path, 1)
    for path in (run.base / INDEX, run.published(1) / INDEX):
        text = json.dumps(json.loads(path.read_text()), indent=2)
        path.write_text(text, encoding=codec, newline="\r\n")
    run.pull(1)


def test_files_that_desktops_add(tmp_path):
    run = Run(tmp_path, 1)
    for directory in (run.base, run.published(1)):
        for name in (f"._{SHARD}", ".DS_Store", "Thumbs.db", f"{SHARD}:Zone.Identifier"):
            (directory / name).write_bytes(b"\0\5\26\7")
        os.mkfifo(directory / "pipe.safetensors")
    pull(run.base, run.source, run.local, 1)
    run.assert_at(1)


def test_an_index_chooses_among_shards(tmp_path):
    save(tmp_path, weights(1))
    expected = checkpoint_digests(save(tmp_path / "clean", weights()))
    assert checkpoint_digests(save(tmp_path, weights(), shards=2)) == expected
    (tmp_path / INDEX).unlink()
    with pytest.raises(DeltaError, match="in both"):
        checkpoint_digests(tmp_path)


def entry(begin, end):
    return {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda it: it.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda it: it.write_text("<!doctype html>"), "not safetensors"),
        (Path.touch, "cut short"),
        (Path.mkdir, "holds no tensors"),
        (lambda it: write_shard(it, {"a": entry(0, 2)}, b"\r\n\0"), "copy it again, as binary"),
        (lambda it: write_shard(it, {"a": entry(0, 2), "b": entry(1, 3)}, b"abc"), "overlaps"),
        (lambda it: write_shard(it, {"a": entry(-8, 0)}), "no valid dtype, shape and offsets"),
        (lambda it: write_shard(it, b"[" * 100_000), "nested too deeply"),
        (lambda it: write_shard(it, {"a": entry(0, 0) | {"shape": [0] * 65}}), "no valid dtype"),
        (lambda it: write_shard(it, b"[]"), "not a JSON object"),
    ],
)
def test_a_bad_checkpoint_names_its_fault(tmp_path, make, message):
    make(tmp_path / "model.safetensors")
    with pytest.raises(DeltaError, match=message):
        checkpoint_digests(tmp_path)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_TENSORS", "4 tensors"), ("MAX_HEADER_BYTES", "0 MiB of headers")]
)
def test_limits_on_all_the_shards_together(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(_checkpoint, limit, 4)
    with pytest.raises(DeltaError, match=f"past the limit of {message}"):
        checkpoint_digests(save(tmp_path, weights(), shards=2))


def test_a_delta_and_a_checkpoint_are_not_taken_for_each_other(tmp_path):
    run = Run(tmp_path, 1)
    with pytest.raises(DeltaError, match="is a delta, not a whole checkpoint"):
        checkpoint_digests(run.published(1))
    save(run.published(2), weights())
    with pytest.raises(DeltaError, match="is a full checkpoint, not a delta"):
        inspect_delta(run.source, 2)


@pytest.mark.parametrize("name", [f"../weight_v000002/{SHARD}", "{source}/" + SHARD, "..", 7])
def test_an_index_cannot_point_outside(tmp_path, name):
    run = Run(tmp_path, 2)
    name = name.format(source=run.published(2)) if isinstance(name, str) else name
    for directory in (run.published(1), run.base):
        edit_json(directory / INDEX, lambda it: it["weight_map"].update(embed=name))
    for version in (1, 0):
        with pytest.raises(DeltaError, match="file in the same directory"):
            run.pull(version)


def rle_frame(blocks, claimed=None, window_log=17):
    """A zstd frame of ``blocks`` x 128 KiB of zeros, at four bytes a block."""
    size = b"" if claimed is None else claimed.to_bytes(8, "little")
    header = b"\x28\xb5\x2f\xfd" + bytes([0xC0 if size else 0, window_log - 10 << 3]) + size
    return header + b"\x02\x00\x10\0" * (blocks - 1) + b"\x03\x00\x10\0"


def overwrite(count, offsets, values):
    return zstandard.compress(np.array([count, *offsets], "<u4").tobytes() + values)


BAD_FRAMES = [
    ("xor", rle_frame(1, claimed=1 << 50), "claims 1,125,899,906,842,624 bytes"),
    ("overwrite", rle_frame(1, claimed=1 << 50), "claims 1,125,899,906,842,624 bytes"),
    ("xor", rle_frame(1 << 17), "holds more than the tensor"),
    ("overwrite", rle_frame(1 << 17), "holds more than the tensor"),
    ("xor", rle_frame(1, window_log=31), "too much memory"),
    ("xor", zstandard.ZstdCompressor(write_content_size=False).compress(b"ab"), "ends early"),
    ("xor", b"", "cannot be read"),
    ("overwrite", overwrite(2**32 - 1, [], b""), "changes 4,294,967,295 bytes"),
    ("overwrite", overwrite(1, [4200], b"a"), "do not ascend within"),
    ("overwrite", overwrite(2, [5, 5], b"ab"), "do not ascend within"),
]

UNDER_A_CAP = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
from splitrig.weightsync import DeltaError, pull
for call in json.load(sys.stdin):
    try:
        print(pull(*call))
    except DeltaError as error:
        print(error)
"""


def test_past_each_limit_a_pull_refuses_within_1_gb(tmp_path):
    run = Run(tmp_path, 0)
    cases = []
    for number, (encoding, frame, message) in enumerate(BAD_FRAMES):
        source = tmp_path / f"frame {number}"
        publish_frames(source, 1, {"embed": frame}, {"embed": "0" * 32}, encoding)
        cases.append(((run.base, source, run.local, 1), message))

    def base(name, data, size, message):
        directory = tmp_path / f"base {len(cases)}"
        directory.mkdir()
        (directory / name).write_bytes(data)
        os.truncate(directory / name, size or len(data))
        cases.append(((directory, run.source, run.local, 0), message))

    base("a.safetensors", (2 << 30).to_bytes(8, "little"), 3 << 30, "past the limit of 32 MiB")
    base(INDEX, b"", 3 << 30, "past the limit of 32 MiB")
    base(INDEX, b"[" + b"{}," * 1_000_001, None, "past the limit of 1,000,000 lists and objects")
    base(INDEX, b'{"a": 1' + b"0" * 10**6 + b"}", None, "not valid JSON")

    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP],
        input=json.dumps([call for call, _ in cases], default=str),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for line, (_, message) in zip(done.stdout.splitlines(), cases, strict=True):
        assert message in line
    run.assert_at(0)

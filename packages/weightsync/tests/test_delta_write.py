import json
import shutil

import numpy as np
import pytest
import zstandard
from safetensors import safe_open
from weightsync_kit import (
    CHECKSUMS,
    ENCODINGS,
    INDEX,
    SHARD,
    Run,
    flip,
    payload,
    raw,
    save,
    trained,
    tree,
    weights,
)

from splitrig.weightsync import (
    DeltaError,
    DeltaInfo,
    _codec,
    _write,
    checkpoint_digests,
    inspect_delta,
    write_delta,
)


@pytest.mark.parametrize("checksum", CHECKSUMS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_writes_slimes_format(tmp_path, encoding, checksum):
    run = Run(tmp_path, 1, encoding=encoding, checksum=checksum)
    old, new = map(raw, run.tensors)
    changed = ["embed", "layer.0", "layer.1"]
    assert json.loads((run.published(1) / INDEX).read_text()) == {
        "metadata": {
            "version": "000001",
            "base_version": "000000",
            "delta_encoding": encoding,
            "compression_format": "zstd",
            "checksum_format": checksum,
        },
        "weight_map": dict.fromkeys(changed, SHARD),
    }
    with safe_open(run.published(1) / SHARD, "numpy") as shard:
        assert shard.metadata() == {name: CHECKSUMS[checksum](new[name]) for name in changed}
        for name in changed:
            # decompress() needs the content size in the frame, as slime's reader does.
            found = zstandard.decompress(shard.get_tensor(name).tobytes())
            assert found == payload(old[name], new[name], encoding)
    size = (run.published(1) / SHARD).stat().st_size
    assert inspect_delta(run.source, 1) == DeltaInfo(1, encoding, checksum, 3, size)


def test_no_change_is_an_index_without_shards(tmp_path):
    run = Run(tmp_path, 0)
    info = write_delta(run.base, run.base, run.source, 1)
    assert (info.tensors, info.wire_bytes) == (0, 0)
    assert not list(run.published(1).glob("*.safetensors"))
    run.tensors.append(run.tensors[0])
    run.pull(1)


def test_many_tensors_take_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(_write, "_TENSORS_A_SHARD", 2)
    run = Run(tmp_path, 1)
    assert len(list(run.published(1).glob("model-0000[01]-of-00002.safetensors"))) == 2
    run.pull(1)


def test_publishing_the_same_version_again_changes_nothing(tmp_path):
    run = Run(tmp_path, 1)
    run.pull(1)
    assert write_delta(run.base, run.export(1), run.source, 1) == inspect_delta(run.source, 1)
    assert run.pull(1).rebuilt is None
    assert list(run.source.iterdir()) == [run.published(1)]


@pytest.mark.parametrize("there", ["other weights", "a damaged copy", "half a version"])
def test_a_published_version_is_never_replaced(tmp_path, there):
    run = Run(tmp_path, 2)
    if there == "a damaged copy":
        flip(run.published(1) / SHARD)
    if there == "half a version":
        (run.published(1) / INDEX).unlink()
    before = tree(run.source)
    with pytest.raises(DeltaError, match="exists and holds something else"):
        write_delta(run.base, run.export(2 if there == "other weights" else 1), run.source, 1)
    assert tree(run.source) == before


def test_a_failed_write_publishes_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    run = Run(tmp_path, 1)
    monkeypatch.setattr(_codec, "encode", full_disk)
    with pytest.raises(DeltaError, match="cannot write version 2: No space"):
        write_delta(run.export(1), run.base, run.source, 2)
    assert list(run.source.iterdir()) == [run.published(1)]


def test_what_a_killed_writer_left_is_removed(tmp_path):
    run = Run(tmp_path, 1)
    shutil.move(run.published(1), run.source / ".weight_v000001.0123abcd.tmp")
    (run.source / ".weight_v000001.mine.tmp").mkdir()
    write_delta(run.base, run.export(1), run.source, 1)
    names = sorted(path.name for path in run.source.iterdir())
    assert names == [".weight_v000001.mine.tmp", "weight_v000001"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it.pop("frozen"), "only .*old has 'frozen'"),
        (lambda it: it.update(head=np.zeros(1)), "only .*new has 'head'"),
        (lambda it: it.update(embed=it["embed"].view(np.int32)), r"F32\[50, 21\].*I32"),
        (lambda it: it.update(embed=it["embed"].reshape(21, 50)), r"F32\[21, 50\]"),
    ],
)
def test_refuses_what_the_format_cannot_carry(tmp_path, change, message):
    tensors = weights()
    old = save(tmp_path / "old", tensors)
    change(tensors)
    with pytest.raises(DeltaError, match=message):
        write_delta(old, save(tmp_path / "new", tensors), tmp_path / "source", 1)
    assert not (tmp_path / "source").exists()


def test_overwrite_refuses_a_tensor_that_its_offsets_cannot_reach(tmp_path, monkeypatch):
    monkeypatch.setattr(_write, "MAX_OVERWRITE_BYTES", 4000)
    with pytest.raises(DeltaError, match="unlike 'embed'; use xor"):
        Run(tmp_path, 1, encoding="overwrite")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "from 1 to 999999"),
        ((10**6,), "from 1 to 999999"),
        ((True,), "whole number"),
        ((1, "rle"), "choose from xor, overwrite"),
        ((1, "xor", "md5"), "choose from xxh3-128, blake3, adler32"),
    ],
)
def test_refuses_a_wrong_call(tmp_path, arguments, message):
    with pytest.raises(DeltaError, match=message):
        write_delta(tmp_path, tmp_path, tmp_path, *arguments)


def test_digests_follow_the_bytes_and_not_the_sharding(tmp_path):
    one = checkpoint_digests(save(tmp_path / "one", weights()))
    assert one == {name: CHECKSUMS["xxh3-128"](data) for name, data in raw(weights()).items()}
    assert one == checkpoint_digests(save(tmp_path / "three", weights(), shards=3))
    assert one != checkpoint_digests(save(tmp_path / "later", trained(weights(), 1)))

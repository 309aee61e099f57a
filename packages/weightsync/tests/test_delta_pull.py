import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zstandard
from weightsync_kit import (
    CHECKSUMS,
    ENCODINGS,
    INDEX,
    SHARD,
    Run,
    edit_json,
    flip,
    load,
    publish_frames,
    publish_plainly,
    raw,
    save,
    trained,
    tree,
    weights,
)

from splitrig.weightsync import DeltaError, PullInfo, _codec, _local, pull, write_delta

FIRST = "model-00001-of-00002.safetensors"


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def test_steps_on_without_copying_again(run):
    assert run.pull(0) == PullInfo(0, (), "it was empty")
    assert {name: data for name, data in tree(run.local).items() if "/" not in name} == tree(
        run.base
    )
    assert run.pull(1) == PullInfo(1, (1,), None)
    assert run.pull(3) == PullInfo(3, (2, 3), None)
    assert run.pull(3) == PullInfo(3, (), None)


@pytest.mark.parametrize("checksum", CHECKSUMS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_reads_deltas_from_several_ranks_of_another_writer(tmp_path, encoding, checksum):
    run = Run(tmp_path, 0)
    for version in (1, 2):
        run.tensors.append(trained(run.tensors[-1], version))
        publish_plainly(run.source, version, *run.tensors[-2:], encoding, checksum, ranks=2)
        run.pull(version)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_tensor_of_many_chunks_with_every_byte_changed(tmp_path, encoding, monkeypatch):
    monkeypatch.setattr(_codec, "_IN_MEMORY", 1 << 16)
    old = np.random.default_rng(0).integers(256, size=9_000_001, dtype=np.uint8)
    new = old.copy()
    new[500_000:1_100_000] += 1
    new[[0, 8 << 20, -1]] += 1
    run = Run(tmp_path, 0, first={"large": old, "frozen": np.zeros(3)})
    run.tensors.append(run.tensors[0] | {"large": new})
    write_delta(run.base, save(run.export(1), run.tensors[1]), run.source, 1, encoding)
    run.pull(1)


@pytest.mark.parametrize("wrong", ["order", "value"])
def test_an_overwrite_that_fails_in_its_last_batch_is_undone(tmp_path, monkeypatch, wrong):
    for name, value in (("_IN_MEMORY", 0), ("_BATCH", 10), ("_STEP", 3)):
        monkeypatch.setattr(_codec, name, value)
    old = np.arange(100, dtype=np.uint8)
    run = Run(tmp_path, 0, first={"a": old, "frozen": np.zeros(3)})
    offsets = [*range(0, 60, 2), 58 if wrong == "order" else 99]
    frame = zstandard.compress(np.array([31, *offsets], "<u4").tobytes() + b"\xff" * 31)
    publish_frames(run.source, 1, {"a": frame}, {"a": "0" * 32}, "overwrite")
    with pytest.raises(DeltaError, match="do not ascend" if wrong == "order" else "wrong checksum"):
        run.pull(1)
    run.assert_at(0)


@pytest.mark.parametrize("version", [0, 1])
def test_goes_backwards(run, version):
    run.pull(3)
    assert run.pull(version).rebuilt == "it was at version 3"


def test_engines_that_share_a_directory_do_the_work_once(run):
    with ThreadPoolExecutor(4) as pool:
        pulls = list(pool.map(lambda _: pull(run.base, run.source, run.local, 3), range(4)))
    assert sorted(info.applied for info in pulls) == [(), (), (), (1, 2, 3)]
    run.assert_at(3)


def test_an_engine_that_has_reloaded_names_the_local_directory_as_its_base(run):
    run.pull(2)
    run.base = run.local
    assert run.pull(3).rebuilt is None
    run.pull(1)


def test_the_base_is_never_patched(run):
    before = tree(run.root)
    with pytest.raises(DeltaError, match="both the base and the local directory"):
        pull(run.base, run.source, run.base, 1)
    assert tree(run.root) == before


def test_a_hugging_face_snapshot_of_links_to_read_only_blobs(run):
    blobs = run.root / "blobs"
    run.base.rename(blobs)
    run.base.mkdir()
    for blob in blobs.iterdir():
        blob.chmod(0o444)
        (run.base / blob.name).symlink_to(f"../blobs/{blob.name}")
    before = tree(blobs)
    run.pull(3)
    assert tree(blobs) == before
    assert (run.local / FIRST).lstat().st_mode & 0o170200 == 0o100200
    with pytest.raises(DeltaError, match="itself"):
        pull(run.base, run.source, blobs, 0)
    (blobs / FIRST).unlink()
    with pytest.raises(DeltaError, match=r"links to .* which is missing"):
        run.pull(3)


class TestLeftByAnotherRun:
    @pytest.mark.parametrize(("left", "asked"), [(0, 0), (1, 1), (1, 2), (3, 0), (3, 2)])
    def test_with_another_base_at_the_same_path(self, run, left, asked):
        run.pull(left)
        shutil.rmtree(run.source)
        assert Run(run.root, seed=1).pull(asked).rebuilt

    def test_with_another_version_1_under_the_same_version_2(self, tmp_path):
        run = Run(tmp_path, 0)
        for seed in (1, 2):
            shutil.rmtree(run.source, ignore_errors=True)
            run.tensors[1:] = [trained(run.tensors[0], seed)] * 2
            publish_plainly(run.source, 1, *run.tensors[:2])
            publish_plainly(run.source, 2, *run.tensors[1:])
            info = run.pull(2)
        assert info.rebuilt == "it was made from another version 1"

    def test_whose_versions_are_gone(self, run):
        run.pull(3)
        shutil.rmtree(run.source)
        with pytest.raises(DeltaError, match="version 3 is not published"):
            run.pull(3)

    def test_of_slimes_reader(self, run):
        shutil.copytree(run.base, run.local)
        flip(run.local / FIRST)
        (run.local / ".weight_sync").mkdir()
        (run.local / ".weight_sync/state.json").write_text('{"version": "000002"}')
        assert run.pull(2).rebuilt == "another reader wrote it"

    def test_of_a_newer_splitrig(self, run):
        run.pull(1)
        edit_json(run.local / _local.RECORD, lambda it: it.update(format=2))
        with pytest.raises(DeltaError, match="newer splitrig"):
            run.pull(2)


class TestPrunedVersions:
    def test_a_pull_steps_on_without_them(self, run):
        run.pull(2)
        shutil.rmtree(run.published(1))
        shutil.rmtree(run.published(2))
        assert run.pull(3).rebuilt is None

    @pytest.mark.parametrize("encoding", ENCODINGS)
    def test_a_bad_delta_is_undone_without_them(self, tmp_path, encoding):
        run = Run(tmp_path, encoding=encoding)
        run.pull(2)
        shutil.rmtree(run.published(1))
        flip(run.published(3) / SHARD, -9)
        with pytest.raises(DeltaError, match="stays at version 2"):
            run.pull(3)
        run.assert_at(2)

    def test_slimes_deltas_need_the_one_before(self, run):
        run.pull(2)
        shutil.rmtree(run.published(1))
        (run.published(3) / "unchanged.json").unlink()
        hidden = run.published(2).rename(run.root / "hidden")
        with pytest.raises(DeltaError, match=r"needs a rebuild .* version 2 is not published"):
            run.pull(3)
        hidden.rename(run.published(2))
        assert run.pull(3).rebuilt is None


class TestFullVersions:
    @pytest.mark.parametrize("shards", [1, 3])
    def test_one_replaces_the_files_and_needs_no_history(self, run, shards):
        run.pull(1)
        shutil.rmtree(run.published(1))
        shutil.rmtree(run.published(2))
        save(run.published(2), run.tensors[2], shards)
        assert run.pull(3) == PullInfo(3, (3,), "version 2 is a full checkpoint")
        names = {path.name for path in run.local.iterdir()} - {".weight_sync"}
        assert names == tree(run.published(2)).keys()

    def test_half_of_one_is_refused(self, run):
        run.pull(3)
        save(run.published(4), weights(), shards=2)
        (run.published(4) / INDEX).unlink()
        (run.published(4) / FIRST).unlink()
        with pytest.raises(DeltaError, match="has 1 of the 2 shards"):
            run.pull(4)
        run.assert_at(3)


class TestOthersFiles:
    def test_they_survive_every_rebuild(self, run):
        (run.local / "notes").mkdir(parents=True)
        mine = {"README": b"mine", "notes/model.safetensors": b"mine too"}
        for name, data in mine.items():
            (run.local / name).write_bytes(data)
        run.pull(3)
        run.pull(0)
        assert mine.items() <= tree(run.local).items()

    @pytest.mark.parametrize("name", ["config.json", FIRST, "adapter.safetensors"])
    def test_one_in_the_way_is_refused(self, run, name):
        run.local.mkdir()
        (run.local / name).write_text("mine")
        with pytest.raises(DeltaError, match=f"holds '{name}', which no pull wrote"):
            run.pull(1)
        assert tree(run.local) == {name: b"mine", ".weight_sync/lock": b""}

    def test_a_shard_that_an_engine_would_load_too_is_refused(self, run):
        run.pull(1)
        shutil.copy(run.export(3) / "model.safetensors", run.local)
        with pytest.raises(DeltaError, match="no pull wrote"):
            run.pull(1)

    def test_nothing_is_written_through_a_link(self, run):
        run.pull(0)
        before = tree(run.base)
        (run.local / FIRST).unlink()
        (run.local / FIRST).symlink_to(run.base / FIRST)
        with pytest.raises(DeltaError, match="no pull wrote"):
            run.pull(1)
        shutil.rmtree(run.local / ".weight_sync")
        (run.local / ".weight_sync").symlink_to(run.base)
        with pytest.raises(DeltaError, match="is a link"):
            run.pull(1)
        assert tree(run.base) == before

    def test_a_snapshot_by_hard_links_keeps_its_bytes(self, run):
        run.pull(1)
        snapshot = shutil.copytree(run.local, run.root / "snapshot", copy_function=os.link)
        run.pull(2)
        assert load(snapshot) == raw(run.tensors[1])

    def test_a_record_cannot_claim_a_file_outside(self, run):
        run.pull(1)
        (run.root / "precious").touch()
        claim = {"../precious": "0" * 32}
        edit_json(run.local / _local.RECORD, lambda it: it["files"].update(claim))
        run.pull(0)
        assert (run.root / "precious").exists()


def damage_tensor(name):
    def damage(local):
        tensor = _local.read_checkpoint(local).tensors[name]
        flip(tensor.path, tensor.offset)

    return damage


@pytest.mark.parametrize("asked", [1, 2])
@pytest.mark.parametrize(
    "damage",
    [
        damage_tensor("frozen"),
        damage_tensor("embed"),
        lambda local: flip(local / "config.json"),
        lambda local: flip(local / FIRST, 12),
        lambda local: os.truncate(local / FIRST, 100),
        lambda local: (local / FIRST).unlink(),
        lambda local: (local / _local.STATE).write_text(""),
        lambda local: (local / _local.STATE).write_text('{"version": "000002"}'),
        lambda local: (local / _local.RECORD).write_text("{"),
    ],
)
def test_damage_to_the_local_directory_is_found_and_mended(run, damage, asked):
    run.pull(1)
    damage(run.local)
    assert run.pull(asked).rebuilt
    assert (run.local / "config.json").read_bytes() == (run.base / "config.json").read_bytes()


def test_damage_under_an_overwrite_is_mended(tmp_path):
    run = Run(tmp_path, encoding="overwrite")
    run.pull(1)
    path, offset, size = _local.read_checkpoint(run.local).tensors["embed"]
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(size), offset)
    assert run.pull(2).rebuilt


def empty(directory):
    for path in directory.iterdir():
        path.unlink()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "version 2 is not published"),
        (empty, "half published"),
        (lambda it: (it / INDEX).unlink(), "half published"),
        (lambda it: (it / SHARD).unlink(), f"lacks '{SHARD}'"),
        (lambda it: os.truncate(it / SHARD, (it / SHARD).stat().st_size - 1), "header describes"),
        (lambda it: shutil.copy(it / SHARD, it / "old.safetensors"), "index does not name"),
        (lambda it: flip(it / SHARD, -9), "does not apply.*stays at version 1"),
        (lambda it: shutil.copy(it / "../weight_v000003" / SHARD, it), "wrong checksum"),
        (lambda it: shutil.copy(it / "../weight_v000003" / INDEX, it), "has version '000003'"),
    ],
)
def test_a_bad_version_costs_nothing(tmp_path, encoding, spoil, message):
    run = Run(tmp_path, encoding=encoding)
    run.pull(1)
    good = shutil.copytree(run.published(2), tmp_path / "good")
    spoil(run.published(2))
    for _ in range(2):  # a retry must not flip bytes back
        with pytest.raises(DeltaError, match=message):
            pull(run.base, run.source, run.local, 3)
        run.assert_at(1)
    shutil.rmtree(run.published(2), ignore_errors=True)
    good.rename(run.published(2))
    assert run.pull(3) == PullInfo(3, (2, 3), None)


@pytest.mark.parametrize("checksum", CHECKSUMS)
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (weights() | {"frozen": np.zeros(7)}, "differ in 'frozen'"),
        (weights() | {"embed": weights(1)["embed"]}, "'embed' does not apply"),
        (weights() | {"embed": np.zeros(3)}, "claims 4,200 bytes, not 24"),
        ({"embed": weights()["embed"]}, "which lack"),
    ],
)
def test_a_delta_from_another_base_is_refused(tmp_path, checksum, other, message):
    run = Run(tmp_path, 1, checksum=checksum)
    with pytest.raises(DeltaError, match=message):
        pull(save(tmp_path / "other", other), run.source, run.local, 1)
    assert load(run.local) == raw(other)


def test_a_wrong_call_creates_nothing(run):
    for version, message in ((4, "not published"), (-1, "from 0"), ("1", "whole number")):
        with pytest.raises(DeltaError, match=message):
            pull(run.base, run.source, run.local, version)
    (run.root / "loop").symlink_to("loop")
    for base in ("misspelt", "loop"):
        with pytest.raises(DeltaError, match=f"{base} is not a directory"):
            pull(run.root / base, run.source, run.local, 1)
    assert not run.local.exists()


def test_a_lock_that_is_never_given_back_is_named(run, monkeypatch):
    run.pull(1)
    monkeypatch.setattr(_local, "LOCK_SECONDS", 0.05)
    with _local.locked(run.local), pytest.raises(DeltaError, match=r"another pull has held .*lock"):
        run.pull(2)
    run.assert_at(1)

"""Checkpoints as trainers save them: tied heads, and files that the index does not list."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from weightsync_kit import (
    ENCODINGS,
    INDEX,
    Run,
    edit_json,
    load,
    publish_plainly,
    raw,
    save,
    trained,
    weights,
)

from splitrig.weightsync import DeltaError, checkpoint_digests, pull, write_delta

HEAD, EMBED = "lm_head.weight", "model.embed_tokens.weight"
STORED = {"h": [HEAD], "e": [EMBED], "b": [HEAD, EMBED]}
TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": False}
GLM = {"architectures": ["Glm4MoeForCausalLM"], "num_nextn_predict_layers": 1}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.chdir(tmp_path)


def matrix(seed):
    return np.random.default_rng(seed).random((9, 5), np.float32)


def model(version, names):
    return {"norm": matrix(100 + version), "frozen": matrix(99)} | dict.fromkeys(
        names, matrix(version)
    )


def saved(directory, tensors, config, shards=1):
    save(directory, tensors, shards)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def pulled(root, version):
    assert pull("v0", "source", "local", version).applied == (version,)
    return load(root / "local")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("saves", ["beee", "ebbb", "bebe", "ehhh", "bhhe"])
def test_a_tied_matrix_arrives_under_the_bases_names(tmp_path, saves, pruned, encoding):
    kept = STORED[saves[0]]
    saved(tmp_path / "v0", model(0, kept), TIED, shards=2)
    for n, kind in enumerate(saves[1:], 1):
        saved(tmp_path / f"v{n}", model(n, STORED[kind]), TIED)
        write_delta(f"v{n - 1}", f"v{n}", "source", n, encoding)
        assert pulled(tmp_path, n) == raw(model(n, kept))
        published = tmp_path / f"source/weight_v{n:06d}"
        if pruned:
            shutil.rmtree(published)
        else:  # slime's reader patches just what a delta names, and fails on any other name
            assert load(published).keys() == {"norm", *kept}


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({}, [HEAD, "transformer.wte.weight"]),
        ({"text_config": TIED}, ["language_model.lm_head.weight", f"language_model.{EMBED}"]),
    ],
)
def test_other_families_tie_too(tmp_path, config, names):
    draft = {"language_model.model.layers.9.embed_tokens.weight": matrix(7)}
    saved(tmp_path / "v0", model(0, names) | draft, config)
    saved(tmp_path / "v1", model(1, names[1:]) | draft, config)
    write_delta("v0", "v1", "source", 1)
    assert pulled(tmp_path, 1) == raw(model(1, names) | draft)


@pytest.mark.parametrize(
    ("names", "other"),
    [
        ([HEAD, "model.language_model.embed_tokens.weight"], "model.embed_audio.embedding.weight"),
        ([f"thinker.{HEAD}", f"thinker.{EMBED}"], f"talker.{EMBED}"),
    ],
)
def test_a_head_is_tied_to_its_own_models_words(tmp_path, names, other):
    saved(tmp_path / "v0", model(0, names) | {other: matrix(7)}, TIED)
    saved(tmp_path / "v1", model(1, names[1:]) | {other: matrix(8)}, TIED)
    write_delta("v0", "v1", "source", 1)
    assert pulled(tmp_path, 1) == raw(model(1, names) | {other: matrix(8)})


def test_a_stale_copy_of_a_tied_head_is_replaced(tmp_path):
    saved(tmp_path / "v0", model(0, [EMBED]) | {HEAD: matrix(7)}, TIED)
    saved(tmp_path / "v1", model(1, [EMBED]), TIED, shards=2)
    edit_json(tmp_path / "v1" / INDEX, lambda it: (m := it["weight_map"]).update({HEAD: m[EMBED]}))
    write_delta("v0", "v1", "source", 1)
    assert pulled(tmp_path, 1) == raw(model(1, [HEAD, EMBED]))


@pytest.mark.parametrize(
    ("old", "new", "config"),
    [
        (model(0, [HEAD, EMBED]), model(1, [EMBED]), UNTIED),
        (model(0, [EMBED]) | {HEAD: matrix(7)}, model(1, [EMBED]), {}),
        (model(0, [EMBED]), model(1, [EMBED]) | {HEAD: matrix(7)}, TIED),
    ],
)
def test_a_head_of_its_own_is_never_lost_or_made_up(tmp_path, old, new, config):
    saved(tmp_path / "v0", old, config)
    saved(tmp_path / "v1", new, config)
    with pytest.raises(DeltaError, match=HEAD):
        write_delta("v0", "v1", "source", 1)


@pytest.mark.parametrize(
    ("config", "moved", "follows"),
    [(TIED, EMBED, [HEAD]), (UNTIED, EMBED, []), (TIED, HEAD, [])],
)
def test_a_tied_head_follows_the_embedding_in_slimes_deltas(tmp_path, config, moved, follows):
    old = model(0, [HEAD, EMBED])
    saved(tmp_path / "v0", old, config)
    publish_plainly(tmp_path / "source", 1, old, old | {moved: matrix(1)})
    assert pulled(tmp_path, 1) == raw(old | dict.fromkeys([moved, *follows], matrix(1)))


@pytest.mark.parametrize("has", [0, 1])
def test_rotary_tables_that_no_engine_reads_may_be_on_one_side(tmp_path, has):
    sides = [model(n, []) for n in (0, 1)]
    sides[has]["model.layers.0.self_attn.rotary_emb.inv_freq"] = matrix(7)
    for n, tensors in enumerate(sides):
        saved(tmp_path / f"v{n}", tensors, {})
    write_delta("v0", "v1", "source", 1)
    assert raw(model(1, [])).items() <= pulled(tmp_path, 1).items()


@pytest.mark.parametrize(("file", "config"), [("mtp", GLM), ("joint_head", {})])
def test_a_file_that_an_engine_loads_by_name_is_carried(tmp_path, file, config):
    for n in (0, 1):
        directory = saved(tmp_path / f"v{n}", model(n, []), config, shards=2)
        save_file({"draft": matrix(n)}, directory / f"{file}.safetensors")
    write_delta("v0", "v1", "source", 1)
    assert pulled(tmp_path, 1) == raw(model(1, ["draft"]))
    (directory / f"{file}.safetensors").unlink()
    with pytest.raises(DeltaError, match=f"only v0 has 'draft' .*{file}.safetensors"):
        write_delta("v0", "v1", "other", 1)


@pytest.mark.parametrize(
    ("shards", "file"),
    [
        (1, "consolidated.safetensors"),
        (1, "pytorch_model.bin"),
        (1, "optimizer.safetensors"),
        (1, "adapter_model.safetensors"),
        (2, "consolidated.safetensors"),
        (2, "model.safetensors"),
        (2, "model-00003-of-00003.safetensors"),
        (2, "adapter_model.safetensors"),
        (2, "mtp.safetensors"),
    ],
)
def test_weights_that_no_engine_loads_stay_out_of_the_local_copy(tmp_path, shards, file):
    for n in (0, 1):
        directory = saved(tmp_path / f"v{n}", model(n, []), {"architectures": ["A"]}, shards)
        save_file({"norm": matrix(n), f"other {n}": matrix(n)}, directory / file)
    write_delta("v0", "v1", "source", 1)
    assert pulled(tmp_path, 1) == raw(model(1, []))
    assert not (tmp_path / "local" / file).exists()
    shutil.copytree("v0", "source/weight_v000002")
    pull("v0", "source", "local", 2)
    assert load(tmp_path / "local") == raw(model(0, []))


def test_an_adapter_alone_is_carried(tmp_path):
    for n in (0, 1):
        (tmp_path / f"v{n}").mkdir()
        (tmp_path / f"v{n}/adapter_config.json").write_text("{}")
        save_file(model(n, []), f"v{n}/adapter_model.safetensors")
    write_delta("v0", "v1", "source", 1)
    assert pulled(tmp_path, 1) == raw(model(1, []))


def test_mistrals_own_layout_has_its_own_index(tmp_path):
    expected = checkpoint_digests(save(tmp_path, weights(), shards=2))
    for path in tmp_path.glob("model-*"):
        path.rename(path.name.replace("model", "consolidated"))
    index = (tmp_path / INDEX).read_text().replace("model-", "consolidated-")
    (tmp_path / "consolidated.safetensors.index.json").write_text(index)
    save_file(weights(1), tmp_path / "consolidated.safetensors")
    assert checkpoint_digests(tmp_path) == expected


def test_an_index_chooses_files_and_not_where_each_tensor_lies(tmp_path):
    run = Run(tmp_path, 0)
    run.tensors.append(trained(run.tensors[0], 1))
    new = save(run.export(1), dict(sorted(run.tensors[1].items())), shards=2)
    shutil.copy(run.base / INDEX, new)
    write_delta(run.base, new, run.source, 1)
    run.pull(1)
    edit_json(new / INDEX, lambda it: (m := it["weight_map"]).update(lost=m["embed"]))
    with pytest.raises(DeltaError, match="'lost'"):
        checkpoint_digests(new)

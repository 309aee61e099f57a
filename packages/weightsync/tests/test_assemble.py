"""A checkpoint that is put together from an earlier one and from pieces."""

import numpy as np
from safetensors.numpy import load_file, save_file

from splitrig.weightsync import checkpoint_digests
from splitrig.weightsync._siblings import assemble, read_checkpoint


def saved(path, **values):
    path.parent.mkdir(exist_ok=True)
    save_file({name: np.full((2, 3), value, "float16") for name, value in values.items()}, path)
    return path


def test_the_latest_piece_wins_and_what_none_brings_stays(tmp_path):
    base = saved(tmp_path / "base/model.safetensors", a=0, b=0, c=0, d=0).parent
    (base / "config.json").write_text("{}")
    pieces = (
        saved(tmp_path / "1.safetensors", a=1, b=1),
        saved(tmp_path / "2.safetensors", b=2, c=2),
    )
    brought = assemble(read_checkpoint(base), pieces, new := tmp_path / "new")
    assert sorted(brought) == ["a", "b", "c"]
    right = saved(tmp_path / "right/model.safetensors", a=1, b=2, c=2, d=0).parent
    assert checkpoint_digests(new) == checkpoint_digests(right)
    assert sorted(name for file in new.glob("*.safetensors") for name in load_file(file)) == [
        *"abcd"
    ]
    assert (new / "config.json").read_text() == "{}"
    assert pieces[1] in [file.resolve() for file in new.iterdir()], "it is not copied"

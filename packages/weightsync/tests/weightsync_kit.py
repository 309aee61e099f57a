"""Small checkpoints, and a second implementation of the format that shares no code with ours."""

import json
import zlib

import blake3
import numpy as np
import xxhash
import zstandard
from safetensors.numpy import load_file, save_file

from splitrig.weightsync import pull, write_delta

INDEX = "model.safetensors.index.json"
SHARD = "model-00000-of-00001.safetensors"
ENCODINGS = ["xor", "overwrite"]
CHECKSUMS = {
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": lambda data: blake3.blake3(data).hexdigest(),
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
}


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return {
        "embed": rng.random((50, 21), np.float32),
        "layer.0": rng.random(333).astype(np.float16),
        "layer.1": rng.integers(255, size=1001, dtype=np.uint8),
        "frozen": rng.random(7),
        "empty": np.zeros((0, 4), np.float32),
    }


def trained(tensors, seed, share=0.05):
    rng = np.random.default_rng(seed)
    result = {name: tensor.copy() for name, tensor in tensors.items()}
    for name in sorted(result.keys() - {"frozen"}):
        raw = result[name].reshape(-1).view(np.uint8)
        raw[rng.random(raw.size) < share] ^= np.uint8(rng.integers(1, 256))
    return result


def save(directory, tensors, shards=1):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text('{"model_type": "llama"}')
    if shards == 1:
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
        return directory
    weight_map = {}
    for number in range(shards):
        file = f"model-{number + 1:05d}-of-{shards:05d}.safetensors"
        names = list(tensors)[number::shards]
        save_file({name: tensors[name] for name in names}, directory / file)
        weight_map |= dict.fromkeys(names, file)
    (directory / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return directory


def raw(tensors):
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def load(directory):
    files = directory.glob("[!.]*.safetensors")
    return {name: data for path in files for name, data in raw(load_file(path)).items()}


def tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def flip(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def edit_json(path, change):
    value = json.loads(path.read_bytes())
    change(value)
    path.write_text(json.dumps(value))


def payload(old, new, encoding):
    before, after = np.frombuffer(old, np.uint8), np.frombuffer(new, np.uint8)
    if encoding == "xor":
        return (before ^ after).tobytes()
    (where,) = np.nonzero(before != after)
    return np.array([len(where), *where], "<u4").tobytes() + after[where].tobytes()


def publish_frames(source, version, frames, digests, encoding, checksum="xxh3-128", ranks=1):
    """Lay a version out as slime does, with one shard a rank."""
    directory = source / f"weight_v{version:06d}"
    directory.mkdir(parents=True)
    weight_map = {}
    for rank in range(ranks):
        file = f"model-{rank:05d}-of-{ranks:05d}.safetensors"
        names = list(frames)[rank::ranks]
        if names:
            arrays = {name: np.frombuffer(frames[name], np.uint8) for name in names}
            save_file(arrays, directory / file, {name: digests[name] for name in names})
            weight_map |= dict.fromkeys(names, file)
    metadata = {
        "version": f"{version:06d}",
        "base_version": f"{version - 1:06d}",
        "delta_encoding": encoding,
        "compression_format": "zstd",
        "checksum_format": checksum,
    }
    (directory / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}))
    return directory


def publish_plainly(source, version, old, new, encoding="xor", checksum="xxh3-128", ranks=1):
    old, new = raw(old), raw(new)
    changed = [name for name in new if new[name] != old[name]]
    frames = {name: zstandard.compress(payload(old[name], new[name], encoding)) for name in changed}
    digests = {name: CHECKSUMS[checksum](new[name]) for name in changed}
    return publish_frames(source, version, frames, digests, encoding, checksum, ranks)


class Run:
    """A training run: its base, the versions that it published, and an engine's directory."""

    def __init__(self, root, versions=3, seed=0, encoding="xor", checksum="xxh3-128", first=None):
        self.root, self.source, self.local = root, root / "source", root / "local"
        self.tensors = [first or weights(seed)]
        self.base = save(self.export(0), self.tensors[0], shards=2)
        for version in range(1, versions + 1):
            self.tensors.append(trained(self.tensors[-1], (seed, version)))
            new = save(self.export(version), self.tensors[-1])
            write_delta(self.export(version - 1), new, self.source, version, encoding, checksum)

    def export(self, version):
        return self.root / f"export {version}"

    def published(self, version):
        return self.source / f"weight_v{version:06d}"

    def pull(self, version):
        """Pull, and insist on exact bytes."""
        info = pull(self.base, self.source, self.local, version)
        self.assert_at(version)
        return info

    def assert_at(self, version):
        assert load(self.local) == raw(self.tensors[version])
        state = json.loads((self.local / ".weight_sync/state.json").read_text())
        assert state == {"version": f"{version:06d}"}

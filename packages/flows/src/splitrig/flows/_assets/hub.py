"""Download the files that serving and training a model need, and no others."""

import io
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from splitrig.envhelpers import InputError, UnfitError
from splitrig.weightsync import INDEX, read_object

_BESIDE_THE_WEIGHTS = (
    "config.json",
    "*_config.json",
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.*",
    "vocab.*",
    "*.model",
    "*.py",
    "*.tiktoken",
)


def fetch(
    name: str,
    cache: Path,
    environ: Mapping[str, str],
    report: Callable[[str], None],
    is_sound: Callable[[Path], bool],
) -> str:
    """Bring the newest revision into the cache, replacing damaged files, and return its id."""
    endpoint = environ.get("HF_ENDPOINT", "").rstrip("/") or None
    token = environ.get("HF_TOKEN") or None

    def download(file: str) -> Path:
        options: dict[str, Any] = {
            "revision": revision,
            "cache_dir": cache,
            "endpoint": endpoint,
            "token": token,
            "tqdm_class": _reporting_bar(f"fetching {name}: {file}", report),
        }
        path = Path(hf_hub_download(name, file, **options))
        if sizes[file] not in (None, path.stat().st_size) or not is_sound(path):
            report(f"{file} is damaged; fetching it again")
            hf_hub_download(name, file, force_download=True, **options)
        return path

    try:
        info = HfApi(endpoint, token).model_info(name, files_metadata=True, timeout=30)
        revision = str(info.sha)
        sizes = {f.rfilename: f.size for f in info.siblings or () if "/" not in f.rfilename}
        if INDEX not in sizes and "model.safetensors" not in sizes:
            raise InputError(f"{name} has no safetensors weights; other formats are not read")
        for file in sorted(sizes):
            if any(fnmatch(file, pattern) for pattern in _BESIDE_THE_WEIGHTS):
                download(file)
        # Weights come last: a snapshot that has them all then has everything else too.
        index = read_object(download(INDEX)) if INDEX in sizes else {}
        for file in sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]:
            if file not in sizes:
                raise InputError(f"{name} is incomplete on the Hub: {file} is missing")
            download(file)
    except InputError:
        raise
    except GatedRepoError:
        raise InputError(f"{name} is gated: accept its terms on the Hub and set HF_TOKEN") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise InputError(
            f"there is no directory and no model on the Hub named {name}. "
            "Check the spelling; a private model needs HF_TOKEN."
        ) from None
    except Exception as error:  # which HTTP library's errors arrive depends on the Hub's release
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UnfitError(
            f"cannot fetch {name} into {cache}: {cause}. Check the network and the disk, and run "
            "it again (finished files are kept), or name a directory that holds the model."
        ) from error
    return revision


def _reporting_bar(title: str, report: Callable[[str], None]) -> type[tqdm]:
    """A progress bar that draws nothing, and reports a line for each tenth of a file."""

    class Bar(tqdm):
        tenths = -1

        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"disable": False, "file": io.StringIO(), "name": None}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            total = self.total or 0
            tenths = 10 * self.n // total if total >= 10**7 else 0
            if tenths > self.tenths:
                self.tenths = tenths
                share = f", {self.n / 1e6:,.0f} of {total / 1e6:,.0f} MB" if tenths else ""
                report(title + share)

    return Bar

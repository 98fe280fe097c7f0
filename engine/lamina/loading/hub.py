"""A model's files from the Hugging Face hub, or from its cache when the hub does not answer."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors
from huggingface_hub.file_download import repo_folder_name

from lamina.errors import LaminaError
from lamina.loading.listing import CONFIG, WEIGHTS, WEIGHTS_INDEX, choose_gguf, has_safetensors
from lamina.loading.settings import file_error
from lamina.loading.transformers.config import Config
from lamina.loading.transformers.files import shard_names
from lamina.loading.transformers.tokenizer import TOKENIZER_FILES

LISTING_TIMEOUT_SECONDS = 10


def download(source: str) -> Path:
    """The GGUF file or the safetensors folder that `org/repo` or `org/repo:tag` names."""
    repo = source.partition(":")[0]
    api = HfApi()
    try:
        info = api.model_info(repo, timeout=LISTING_TIMEOUT_SECONDS)
        files = {sibling.rfilename for sibling in info.siblings or []}
        # One revision for all files, in case the repo changes between two of them.
        return _gather(source, files, lambda name: Path(api.hf_hub_download(repo, name, revision=info.sha)))
    except LaminaError:
        raise
    except Exception as error:  # the hub's HTTP client, and so its exceptions, differ between versions
        if cached := _from_cache(source, repo):
            return cached
        raise file_error(source, _cause(error)) from error


def _gather(source: str, files: Collection[str], fetch: Callable[[str], Path]) -> Path:
    tag = source.partition(":")[2] or None
    if tag or not has_safetensors(files):
        parts = [fetch(name) for name in choose_gguf(source, files, tag)]
        return parts[0]
    if CONFIG not in files:
        raise file_error(source, f"holds no {CONFIG}")
    config = fetch(CONFIG)
    Config(config)  # refuses an unsupported model before its weights are downloaded
    # The weights come last, so an interrupted download never looks like a model without a tokenizer.
    for name in TOKENIZER_FILES:
        if name in files:
            fetch(name)
    for name in [WEIGHTS] if WEIGHTS in files else shard_names(fetch(WEIGHTS_INDEX)):
        fetch(name)
    return config.parent


def _from_cache(source: str, repo: str) -> Path | None:
    """The newest revision that has the model: each holds only the files that were asked for."""
    snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "snapshots")
    for snapshot in sorted(snapshots.glob("*"), key=lambda path: -path.stat().st_mtime):
        files = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
        with suppress(LaminaError):
            return _gather(source, files, snapshot.joinpath)
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the repo is gated: accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "no such file, folder or hub repo; for a private repo, run `hf auth login`"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "not in the hub's cache, and HF_HUB_OFFLINE is set"
    return f"not in the hub's cache, and the download failed: {type(error).__name__}: {error!s:.200}"

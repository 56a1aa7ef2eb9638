"""Keep a script's run from the user's files, from trackers and hubs, and from other programs."""

import functools
import os
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import huggingface_hub
import torch
import transformers
from wrapt import register_post_import_hook

import mcore_gradfix

from ...overlay import Overlay

_NO_TRACKERS = {
    **dict.fromkeys(("WANDB_MODE", "SWANLAB_MODE"), "disabled"),
    "COMET_MODE": "DISABLED",
    "TOKENIZERS_PARALLELISM": "false",
}
_UPLOADS = (
    *("create_repo", "create_commit", "create_branch", "create_tag", "delete_repo"),
    *("upload_file", "upload_folder", "upload_large_folder", "preupload_lfs_files"),
)
_DOWNLOADERS = (
    *("huggingface_hub.file_download", "huggingface_hub._snapshot_download"),
    *("huggingface_hub.hf_file_system", "datasets.load", "datasets.download", "datasets.utils"),
    *("transformers.utils.hub", "transformers.tokenization_utils", "modelscope.hub.file_download"),
    "modelscope.hub.snapshot_download",
)
_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx", "*.h5"]
_WORTH_A_POOL = 10_000
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


def isolate(scratch: Path, cache: Path) -> Callable[[], None]:
    """`cache` is shared by the runs. It gives a function after which files are real again."""
    os.environ.update(_NO_TRACKERS, TMPDIR=str(scratch))
    for name in ("USE_RAY", "SWIFT_CONFIG_FILE", "MODELSCOPE_API_TOKEN"):
        os.environ.pop(name, None)
    sys.modules["ray"] = None  # type: ignore[assignment]
    tempfile.tempdir = str(scratch)
    # The script may call it, and would patch the unpatched run.
    vars(mcore_gradfix)["apply"] = lambda *args, **kwargs: mcore_gradfix.status()
    downloads = [huggingface_hub.constants.HF_HOME, huggingface_hub.constants.HF_HUB_CACHE]
    downloads += filter(None, map(os.environ.get, ("HF_DATASETS_CACHE", "MODELSCOPE_CACHE")))
    downloads.append(os.path.expanduser("~/.cache/modelscope"))
    overlay = Overlay(str(scratch), ["/dev", "/proc", str(cache), *downloads])
    _redirect_native_writers(overlay)
    _download_no_weights()
    _upload_nothing()
    register_post_import_hook(functools.partial(_cache_in, cache), "datasets")
    overlay.install()
    refuse_the_outside()
    return overlay.lift


def refuse_the_outside() -> None:
    sys.addaudithook(_on_event)


def _redirect_native_writers(overlay: Overlay) -> None:
    """They do not go through Python's `open`."""

    def redirect(owner: Any, name: str, place: int, keyword: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if isinstance(kwargs.get(keyword), str | os.PathLike):
                kwargs[keyword] = overlay.for_writing(kwargs[keyword])
            elif len(args) > place and isinstance(args[place], str | os.PathLike):
                args = (*args[:place], overlay.for_writing(args[place]), *args[place + 1 :])
            return original(*args, **kwargs)

        setattr(owner, name, call)

    import safetensors.torch
    import tokenizers

    redirect(torch, "save", 1, "f")
    redirect(safetensors.torch, "save_file", 1, "filename")
    redirect(tokenizers.Tokenizer, "save", 1, "path")
    for owner in (transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase):
        redirect(owner, "save_pretrained", 1, "save_directory")
    register_post_import_hook(
        lambda peft: redirect(peft.PeftModel, "save_pretrained", 1, "save_directory"), "peft"
    )
    register_post_import_hook(
        lambda parquet: redirect(parquet.ParquetWriter, "__init__", 1, "where"), "pyarrow.parquet"
    )


def _download_no_weights() -> None:
    def without_weights(module: ModuleType) -> None:
        original = module.snapshot_download

        def download(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("repo_type") in (None, "model"):
                given = kwargs.get("ignore_patterns") or []
                kwargs["ignore_patterns"] = [*([given] if type(given) is str else given), *_WEIGHTS]
            return original(*args, **kwargs)

        vars(module)["snapshot_download"] = download

    for name in ("huggingface_hub", "modelscope"):
        register_post_import_hook(without_weights, name)


def _upload_nothing() -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise PermissionError("a check changes nothing on a hub")

    def skip(*_: Any, **__: Any) -> None:
        pass

    for name in _UPLOADS:
        setattr(huggingface_hub.HfApi, name, refuse)
    vars(huggingface_hub)["login"] = skip
    for owner in (transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase):
        owner.push_to_hub = skip


def _cache_in(cache: Path, datasets: ModuleType) -> None:
    """It would write beside data that was loaded from a disk."""

    def path(_: Any, fingerprint: str) -> str:
        return str(cache / f"cache-{fingerprint}.arrow")

    @functools.wraps(map_rows := datasets.Dataset.map)
    def map_once(rows: Any, *args: Any, **kwargs: Any) -> Any:
        """What an earlier run of this check has cached cannot be stale."""
        alone = {"num_proc": None} if len(rows) < _WORTH_A_POOL else {}
        return map_rows(rows, *args, **kwargs | alone | {"load_from_cache_file": True})

    datasets.Dataset._get_cache_file_path, datasets.Dataset.map = path, map_once


def _is_downloading() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_DOWNLOADERS):
        frame = frame.f_back
    return frame is not None


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    """gloo's sockets are not Python's, so the ranks still reach each other."""
    if event in _STARTS_A_PROGRAM:
        raise PermissionError("a check lets a script start no other program")
    is_sending = event in ("socket.connect", "socket.sendto")
    is_outside = event == "socket.getaddrinfo" or (
        is_sending and arguments[0].family != socket.AF_UNIX
    )
    if is_outside and not _is_downloading():
        raise PermissionError("a check lets a script use the network only to download from a hub")

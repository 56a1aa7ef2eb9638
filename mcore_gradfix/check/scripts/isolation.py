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

from wrapt import register_post_import_hook

import mcore_gradfix

from .overlay import Overlay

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
_DOWNLOADS = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "MODELSCOPE_CACHE")
_KERNEL_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_NATIVE_WRITERS: tuple[tuple[str, str, int, str], ...] = (
    ("torch", "save", 1, "f"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained", 1, "save_directory"),
    (
        "transformers.tokenization_utils_base",
        "PreTrainedTokenizerBase.save_pretrained",
        1,
        "save_directory",
    ),
    ("peft", "PeftModel.save_pretrained", 1, "save_directory"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
)
"""They do not go through Python's `open`. With the place and the name of their path."""
_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx", "*.h5"]
_WORTH_A_POOL = 10_000
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


def isolate(scratch: Path, cache: Path, compiles: bool) -> Callable[[], None]:
    """`cache` is shared by the runs. It gives a function after which files are real again.

    A device's kernels are built by other programs, so a run that `compiles` may start some.
    """
    os.environ.update(_NO_TRACKERS, TMPDIR=str(scratch))
    os.environ.update({name: str(cache / name) for name in _KERNEL_CACHES})
    for name in ("USE_RAY", "SWIFT_CONFIG_FILE", "MODELSCOPE_API_TOKEN"):
        os.environ.pop(name, None)
    sys.modules["ray"] = None  # type: ignore[assignment]
    tempfile.tempdir = str(scratch)
    # The script may call it, and would patch the unpatched run.
    vars(mcore_gradfix)["apply"] = lambda *args, **kwargs: mcore_gradfix.status()
    home = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    downloads = [f"{home}/huggingface", "~/.cache/modelscope", *map(os.environ.get, _DOWNLOADS)]
    free = ["/dev", "/proc", str(cache), *map(os.path.expanduser, filter(None, downloads))]
    overlay = Overlay(str(scratch), free)
    _redirect_native_writers(overlay)
    _download_no_weights()
    register_post_import_hook(_upload_nothing, "huggingface_hub")
    register_post_import_hook(_push_nothing, "transformers.utils.hub")
    register_post_import_hook(functools.partial(_cache_in, cache), "datasets")
    overlay.install()
    refuse_the_outside(compiles)
    return overlay.lift


def refuse_the_outside(compiles: bool = False) -> None:
    sys.addaudithook(_refuse_the_network)
    if not compiles:
        sys.addaudithook(_refuse_programs)


def _redirect_native_writers(overlay: Overlay) -> None:
    def redirect(path: str, place: int, keyword: str, module: ModuleType) -> None:
        kind, _, name = path.rpartition(".")
        original = getattr(owner := getattr(module, kind) if kind else module, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if isinstance(kwargs.get(keyword), str | os.PathLike):
                kwargs[keyword] = overlay.for_writing(kwargs[keyword])
            elif len(args) > place and isinstance(args[place], str | os.PathLike):
                args = (*args[:place], overlay.for_writing(args[place]), *args[place + 1 :])
            return original(*args, **kwargs)

        setattr(owner, name, call)

    for module, path, place, keyword in _NATIVE_WRITERS:
        register_post_import_hook(functools.partial(redirect, path, place, keyword), module)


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


def _upload_nothing(hub: ModuleType) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise PermissionError("a check changes nothing on a hub")

    for name in _UPLOADS:
        setattr(hub.HfApi, name, refuse)
    vars(hub)["login"] = _skip


def _push_nothing(hub: ModuleType) -> None:
    """Each class that can push has a copy of the method."""
    kinds = [hub.PushToHubMixin]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if "push_to_hub" in vars(kind):
            kind.push_to_hub = _skip


def _skip(*_: Any, **__: Any) -> None:
    pass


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


def _refuse_programs(event: str, _: tuple[Any, ...]) -> None:
    if event in _STARTS_A_PROGRAM:
        raise PermissionError("a check lets a script start no other program")


def _refuse_the_network(event: str, arguments: tuple[Any, ...]) -> None:
    """gloo's and NCCL's sockets are not Python's, so the ranks still reach each other."""
    is_sending = event in ("socket.connect", "socket.sendto")
    is_outside = event == "socket.getaddrinfo" or (
        is_sending and arguments[0].family != socket.AF_UNIX
    )
    if is_outside and not _is_downloading():
        raise PermissionError("a check lets a script use the network only to download from a hub")

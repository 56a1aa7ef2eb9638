"""Find and read a model's `config.json`, and nothing else of the model."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from ..errors import CheckError, first_line

MAX_BYTES = 10_000_000
_FILE, _ADAPTER = "config.json", "adapter_config.json"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_SECONDS = 10


def read_config(model: str | os.PathLike[str]) -> dict[str, Any]:
    """`model` is a file, a folder or a Hugging Face Hub id."""
    name = os.fspath(model)
    if not name:
        raise CheckError("the model's name is empty")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return read_json(path / _FILE)
    if os.path.lexists(path) or name.endswith(".json") or not HUB_ID.fullmatch(name):
        return read_json(path)
    return _read_from_hub(name)


def base_model_of(name: str) -> str:
    """A LoRA checkpoint has no config, and names the model that has. Any other is its own base."""
    path = Path(os.path.expanduser(name))
    folder = path.parent if path.name == _ADAPTER else path
    if not os.path.isfile(folder / _ADAPTER) or os.path.exists(folder / _FILE):
        return name
    named = [read_json(folder / _ADAPTER).get("base_model_name_or_path")]
    if os.path.isfile(folder / "args.json"):  # ms-swift's also has the name on the hub
        named += map(read_json(folder / "args.json").get, ("model_dir", "model"))
    names = [each for each in named if each and isinstance(each, str)]
    here = (each for each in names if os.path.isfile(os.path.join(each, _FILE)))
    if base := next(here, None) or next(filter(HUB_ID.fullmatch, names), None):
        return base
    where = f", {names[-1]!r}, is not on this machine" if names else " is not named in it"
    raise CheckError(f"{name!r} is a LoRA checkpoint, and its base model{where}; give that instead")


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise CheckError(f"cannot read {str(path)!r}: {cause}") from error
    _refuse_if_large(repr(str(path)), len(content), max_bytes)
    return content


def read_json(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    shown = repr(str(path))
    try:
        found = json.loads(read_bytes(path, max_bytes))  # given bytes, it heeds a byte-order mark
    except (ValueError, RecursionError) as error:
        raise CheckError(f"{shown} is not valid JSON: {first_line(error)}") from error
    if not isinstance(found, dict):
        raise CheckError(f"{shown} must hold a JSON object, not {type(found).__name__}")
    return found


def _refuse_if_large(shown: str, size: int, max_bytes: int = MAX_BYTES) -> None:
    if size > max_bytes:
        raise CheckError(f"{shown} is over {max_bytes // 10**6} MB, which no config is")


def _read_from_hub(name: str) -> dict[str, Any]:
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise CheckError(
            f"{name!r} is no file or folder, and reading the Hub needs the package huggingface_hub"
        ) from error
    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, _FILE), str):
            return read_json(Path(cached))
        about = hub.get_hf_file_metadata(hub.hf_hub_url(name, _FILE), timeout=_HUB_SECONDS)
        _refuse_if_large(f"the {_FILE} of {name!r}", about.size or 0)
        # Not into the user's cache: a check leaves the environment as it was.
        with tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as folder:
            return read_json(Path(hub.hf_hub_download(name, _FILE, cache_dir=folder)))
    except CheckError:
        raise
    except Exception as error:  # the Hub's client has changed its HTTP library, and so its errors
        raise CheckError(
            f"{name!r} is no file or folder, and the Hugging Face Hub gave no {_FILE} for it: "
            f"{first_line(error)}"
        ) from error

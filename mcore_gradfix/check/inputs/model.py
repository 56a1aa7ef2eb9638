"""Find and read a model's `config.json`, and nothing else of the model."""

import os
import re
import tempfile
from pathlib import Path

from ..errors import CheckError, first_line
from . import fields as f
from .files import read_settings, refuse_if_large
from .saved_run import SavedRun, is_saved_run

_LIMITS = {f.LAYERS: 10_000, "num_labels": 100_000}  # transformers makes lists of that length
_OPTIONAL = (f.KV_HEADS, "head_dim", *f.EXPERTS, *f.LINEAR_HEADS, "intermediate_size")
_FILE, _ADAPTER = "config.json", "adapter_config.json"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_SECONDS = 10


def read_config(name: str) -> f.Fields:
    """`name` is a file, a folder or a Hugging Face Hub id. It is refused if it is malformed."""
    if not name:
        raise CheckError("the model's name is empty")
    path = Path(os.path.expanduser(name))
    if os.path.lexists(path) or name.endswith(".json") or not HUB_ID.fullmatch(name):
        config = read_settings(path / _FILE if os.path.isdir(path) else path)
    else:
        config = _read_from_hub(name)
    if is_saved_run(config):
        raise CheckError(f"{name!r} is a run's args.json, not a model: give it to check_command")
    _validate(config)
    return config


def base_model_of(name: str) -> str:
    """A LoRA checkpoint has no config, and names the model that has. Any other is its own base."""
    path = Path(os.path.expanduser(name))
    folder = path.parent if path.name == _ADAPTER else path
    if not os.path.isfile(folder / _ADAPTER) or os.path.exists(folder / _FILE):
        return name
    named = [read_settings(folder / _ADAPTER).get("base_model_name_or_path")]
    if os.path.isfile(folder / "args.json"):  # ms-swift's also has the name on the hub
        named += map(SavedRun.read(folder).values.get, ("model_dir", "model"))
    names = [each for each in named if each and isinstance(each, str)]
    here = (each for each in names if os.path.isfile(os.path.join(each, _FILE)))
    if base := next(here, None) or next(filter(HUB_ID.fullmatch, names), None):
        return base
    where = f", {names[-1]!r}, is not on this machine" if names else " is not named in it"
    raise CheckError(f"{name!r} is a LoRA checkpoint, and its base model{where}; give that instead")


def _validate(config: f.Fields) -> None:
    """Before transformers has added its defaults."""
    if not isinstance(config.get("model_type"), str) or not config["model_type"]:
        raise CheckError("the config has no model_type, so it is not a model's config.json")
    text = f.language_side(config)
    for key in (*f.REQUIRED, *_OPTIONAL):
        value, least = text.get(key), int(key in f.REQUIRED)
        if value is not None and (type(value) is not int or value < least):
            raise CheckError(f"the config's {key} must be a whole number, not {value!r:.60}")
    for fields in (config, text):
        for key, limit in _LIMITS.items():
            if f.sizes(fields, key).get(key, 0) > limit:
                raise CheckError(f"the config's {key} is over {limit}")


def _read_from_hub(name: str) -> f.Fields:
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise CheckError(
            f"{name!r} is no file or folder, and reading the Hub needs the package huggingface_hub"
        ) from error
    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, _FILE), str):
            return read_settings(Path(cached))
        about = hub.get_hf_file_metadata(hub.hf_hub_url(name, _FILE), timeout=_HUB_SECONDS)
        refuse_if_large(f"the {_FILE} of {name!r}", about.size or 0)
        # Not into the user's cache: a check leaves the environment as it was.
        with tempfile.TemporaryDirectory(prefix="mcore-gradfix-") as folder:
            return read_settings(Path(hub.hf_hub_download(name, _FILE, cache_dir=folder)))
    except CheckError:
        raise
    except Exception as error:  # the Hub's client has changed its HTTP library, and so its errors
        raise CheckError(
            f"{name!r} is no file or folder, and the Hugging Face Hub gave no {_FILE} for it: "
            f"{first_line(error)}"
        ) from error

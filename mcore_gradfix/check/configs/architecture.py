"""Turn a `config.json` into the tiny config object that a backend builds from."""

import contextlib
import copy
import dataclasses
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig, dynamic_module_utils

from ...harness.layout import Layout
from ...patching.introspection import installed_version
from ..errors import CheckError, UnreadableConfig
from ..limits import memory_limit
from ..options import Options
from ..report import Change
from . import fields as f
from .layers import shrink_layers
from .towers import shrink_towers
from .validation import validate_split
from .widths import shrink_widths

_CONFIG_GIGABYTES = 1
_REMOTE_PACKAGE = "transformers_modules"
_LIKE_ITS_PLAIN_GPT = ("mistral", "mixtral")


@dataclass(frozen=True)
class Architecture:
    hf_config: Any
    config: f.Fields
    """The same, as plain data."""
    shrunk: tuple[Change, ...]
    left_out: tuple[str, ...]


def model_types() -> list[str]:
    """Those that the installed mcore-bridge can build."""
    from mcore_bridge.model.register import MODEL_MAPPING

    return sorted({name for meta in MODEL_MAPPING.values() for name in meta.model_types})


def tiny_architecture(
    model: str, file: f.Fields, layout: Layout, options: Options, folder: Path
) -> Architecture:
    """For mcore-bridge. `folder` is an empty one that outlives the check."""
    model_type = file["model_type"]
    is_registered = model_type in model_types()
    if not is_registered and model_type not in _LIKE_ITS_PLAIN_GPT:
        raise UnreadableConfig(
            f"mcore-bridge {installed_version('mcore-bridge')} has no architecture "
            f"{model_type!r:.80}; it has {', '.join(model_types())}"
        )
    # mcore-bridge reads the file again, for `tie_word_embeddings`. No code lies beside this copy.
    (folder / "config.json").write_text(json.dumps(file), "utf-8")
    tiny = shrunk_architecture(model, file, layout, options, folder)
    if is_registered:
        return tiny
    plain = f"mcore-bridge cannot load {model_type}, so it is built as a plain GPT"
    return dataclasses.replace(tiny, left_out=(*tiny.left_out, plain))


def shrunk_architecture(
    model: str,
    file: f.Fields,
    layout: Layout,
    options: Options,
    folder: Path,
    with_towers: bool = False,
) -> Architecture:
    """`with_towers` is for a backend that builds them, although they do not run."""
    config, config_class = complete_config(model, file, options.trust_remote_code, folder)
    left_out = _left_out(config, has_class=config_class is not None)
    config.pop("quantization_config", None)

    text = f.language_side(config)
    validate_split(text, layout, options.edge_stages)
    with reading_the_config():
        new = shrink_layers(text, layout.pp * layout.vpp)
        new |= shrink_widths(text | new, layout, coarse=options.bf16)
        shrunk, real_width = changes_to(text, new), text["hidden_size"]
        text.update(new)
        if with_towers:
            shrink_towers(config, real_width)
        hf_config = _instantiate(config_class, config)
    hf_config.name_or_path = str(folder)
    # Without its towers, mcore-bridge's Gemma 4 looks for these at the top.
    hf_config.hidden_size = text["hidden_size"]
    hf_config.dtype = torch.bfloat16 if options.bf16 else torch.float32
    return Architecture(hf_config, file | config, shrunk, left_out)


def complete_config(
    model: str, file: f.Fields, trust_remote_code: bool, folder: Path
) -> tuple[f.Fields, Any]:
    """With the defaults of its class, and that class if there is one."""
    with reading_the_config():
        config_class = _config_class(model, file, trust_remote_code, folder)
        config = _instantiate(config_class, file).to_dict() if config_class else copy.deepcopy(file)
    text = f.language_side(config)
    if isinstance(kinds := text.get("layers_block_type"), list):  # Nemotron-H only lists them
        text.setdefault(f.LAYERS, len(kinds))
    return config, config_class


def changes_to(fields: f.Fields, new: f.Fields) -> tuple[Change, ...]:
    return tuple(Change(key, fields.get(key), v) for key, v in new.items() if fields.get(key) != v)


@contextlib.contextmanager
def reading_the_config() -> Iterator[None]:
    try:
        with memory_limit(_CONFIG_GIGABYTES, "reading the config"):
            yield
    except CheckError:
        raise
    except Exception as error:  # a field of the wrong type can raise anything
        cause = " ".join(str(error).split())
        message = f"the config is not valid: {type(error).__name__}: {cause:.400}"
        raise UnreadableConfig(message) from error


def _config_class(model: str, file: f.Fields, trust_remote_code: bool, folder: Path) -> Any:
    if trust_remote_code and "auto_map" in file:
        cache = dynamic_module_utils.HF_MODULES_CACHE
        dynamic_module_utils.HF_MODULES_CACHE = str(folder / "modules")
        if package := sys.modules.get(_REMOTE_PACKAGE):  # an earlier check's folder is gone
            package.__path__ = [str(folder / "modules" / _REMOTE_PACKAGE), *package.__path__]
        try:
            place = str(Path(model).parent) if Path(model).is_file() else model
            reference, hub_cache = file["auto_map"]["AutoConfig"], str(folder / "hub")
            return dynamic_module_utils.get_class_from_dynamic_module(reference, place, hub_cache)
        finally:
            dynamic_module_utils.HF_MODULES_CACHE = cache
    if file["model_type"] not in CONFIG_MAPPING:  # lazy, so `get` finds nothing
        return None
    return CONFIG_MAPPING[file["model_type"]]


def _instantiate(config_class: Any, config: f.Fields) -> Any:
    config = copy.deepcopy(config)
    if config_class is not None:
        return config_class.from_dict(config)
    # mcore-bridge only reads attributes, so the file's own fields can stand in for the class.
    plain = PretrainedConfig()
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            is_known = value.get("model_type") in CONFIG_MAPPING
            value = AutoConfig.for_model(**value) if is_known else _instantiate(None, value)
        setattr(plain, key, value)
    return plain


def _left_out(config: f.Fields, has_class: bool) -> tuple[str, ...]:
    text = f.language_side(config)
    conditions = {
        "vision and audio towers": text is not config,
        "quantization": "quantization_config" in config,
        "defaults that only the model's remote code sets (see trust-remote-code)": not has_class,
    }
    return tuple(what for what, holds in conditions.items() if holds)

"""Complete a `config.json` with the defaults of its class in transformers."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig, dynamic_module_utils

from ...compare.errors import CannotJudge
from ...harness.limits import memory_limit
from ..errors import CheckError, UnreadableConfig
from . import fields as f

_CONFIG_GIGABYTES = 1
_REMOTE_PACKAGE = "transformers_modules"


def complete_config(
    model: str, file: f.Fields, trust_remote_code: bool, folder: Path
) -> tuple[f.Fields, Any]:
    """With the defaults of its class, and that class if there is one."""
    with reading_the_config():
        config_class = _config_class(model, file, trust_remote_code, folder)
        config = instantiate(config_class, file).to_dict() if config_class else copy.deepcopy(file)
    text = f.language_side(config)
    if isinstance(kinds := text.get("layers_block_type"), list):  # Nemotron-H only lists them
        text.setdefault(f.LAYERS, len(kinds))
    return config, config_class


@contextlib.contextmanager
def reading_the_config() -> Iterator[None]:
    try:
        with memory_limit(_CONFIG_GIGABYTES, "reading the config"):
            yield
    except (CheckError, CannotJudge) as error:
        raise CheckError(str(error)) from error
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


def instantiate(config_class: Any, config: f.Fields) -> Any:
    config = copy.deepcopy(config)
    if config_class is not None:
        return config_class.from_dict(config)
    # mcore-bridge only reads attributes, so the file's own fields can stand in for the class.
    plain = PretrainedConfig()
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            is_known = value.get("model_type") in CONFIG_MAPPING
            value = AutoConfig.for_model(**value) if is_known else instantiate(None, value)
        setattr(plain, key, value)
    return plain

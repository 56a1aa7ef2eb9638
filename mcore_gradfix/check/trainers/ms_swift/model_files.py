"""Find a model's small files: its config, and those of its tokenizer and processor."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import modelscope
from swift.model import MODEL_MAPPING

from ...errors import CheckError, first_line
from ...inputs.model import HUB_ID, base_model_of

PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", *PROCESSOR_FILES)


def find_model(
    model: str, revision: str | None, use_hf: bool, token: str | None, code: bool, scratch: Path
) -> Path:
    """A folder, a hub's cache, or a download into `scratch`. With `code`, Python files too."""
    model = base_model_of(model)
    if os.path.lexists(path := Path(os.path.expanduser(model))) or not HUB_ID.fullmatch(model):
        return path.parent if path.name == "config.json" else path
    patterns = [*_FILES, *["*.py"] * code]

    def from_hugging_face(**options: Any) -> str:
        options |= {"revision": revision, "token": token} if use_hf else {}
        name = model if use_hf else _on_hugging_face(model)
        return str(huggingface_hub.snapshot_download(name, allow_patterns=patterns, **options))

    def from_modelscope(**options: Any) -> str:
        options |= {"token": token} if token and "cache_dir" in options else {}
        return str(
            modelscope.snapshot_download(model, revision, allow_patterns=patterns, **options)
        )

    hubs: dict[str, Callable[..., str]] = {"the Hugging Face Hub": from_hugging_face}
    if not use_hf:
        hubs = {"ModelScope": from_modelscope, **hubs}
    for fetch in hubs.values():
        with contextlib.suppress(Exception):  # each client has errors of its own
            if Path(cached := fetch(local_files_only=True), "config.json").exists():
                return Path(cached)
    causes = ["HF_HUB_OFFLINE is set"]
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        causes = []
        for hub, fetch in hubs.items():
            try:
                return Path(fetch(cache_dir=str(scratch)))
            except Exception as error:
                causes.append(f"{hub} answers {first_line(error):.150}")
    raise CheckError(f"the model {model!r} is no folder and in no cache, and {'; '.join(causes)}")


def _on_hugging_face(model: str) -> str:
    return next((theirs for ours, theirs in _hub_ids() if ours == model and theirs), model)


def _hub_ids() -> Iterator[tuple[str, str | None]]:
    for meta in MODEL_MAPPING.values():
        for group in meta.model_groups:
            yield from ((each.ms_model_id, each.hf_model_id) for each in group.models)

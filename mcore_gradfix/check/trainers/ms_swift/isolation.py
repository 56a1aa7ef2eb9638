"""Keep a rank from the network, and its files in a scratch folder. It is for good."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
from transformers import dynamic_module_utils

import mcore_gradfix

_TOKENS = ("MODELSCOPE_API_TOKEN", "HF_TOKEN")


def isolate(scratch: Path) -> None:
    for name in (*_TOKENS, "SWIFT_CONFIG_FILE"):  # ms-swift would log in, and copy that file
        os.environ.pop(name, None)
    os.environ.update(MODELSCOPE_CACHE=str(scratch / "cache"), TOKENIZERS_PARALLELISM="false")
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    datasets.config.HF_DATASETS_CACHE = scratch / "cache"
    dynamic_module_utils.HF_MODULES_CACHE = str(scratch / "modules")
    # A plugin of the user's may call it, and would patch the unpatched run.
    vars(mcore_gradfix)["apply"] = lambda *args, **kwargs: mcore_gradfix.status()
    sys.addaudithook(_refuse_connections)


def _refuse_connections(event: str, arguments: tuple[Any, ...]) -> None:
    """gloo's sockets are not Python's, so the ranks still reach each other."""
    is_sending = event in ("socket.connect", "socket.sendto")
    if event == "socket.getaddrinfo" or (is_sending and arguments[0].family != socket.AF_UNIX):
        raise PermissionError("a check lets the trainer and its plugins use no network")

"""Import transformers' `Trainer` for CPU ranks. It needs no Megatron package."""

import importlib
import os
import sys
import warnings

from .stack import install_what_is_there, not_collecting


def preload_transformers(*modules: str) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
    with not_collecting(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        install_what_is_there()
        from . import cuda_requests, deepspeed

        cuda_requests.install()
        deepspeed.install()
        for unused in ("transformer_engine", "megatron"):  # PEFT imports them if it can
            sys.modules.setdefault(unused, None)  # type: ignore[arg-type]
        if sys.modules.get("bitsandbytes", ...) is None:  # optimizers of scripts import it unasked
            del sys.modules["bitsandbytes"]
        for name in modules:
            importlib.import_module(name)
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.")  # deprecations

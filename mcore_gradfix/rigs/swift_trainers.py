"""Imports ms-swift's trainers. Before 4.3 they import its vLLM engine, which no case starts."""

import importlib
import importlib.metadata
import sys
from types import ModuleType

from ..patching.releases import is_older

if is_older(importlib.metadata.version("ms-swift"), "4.3"):
    engine = ModuleType("swift.infer_engine.grpo_vllm_engine")
    vars(engine).update(GRPOVllmEngine=object)
    sys.modules[engine.__name__] = engine

for trainer in ("trainer", "gkd_trainer", "embedding_trainer", "grpo_trainer"):
    importlib.import_module(f"swift.megatron.trainers.{trainer}")

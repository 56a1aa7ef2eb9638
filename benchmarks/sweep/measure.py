"""Judge, on the stack that is on the path, each case that no earlier stack could run."""

import argparse
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import stacks
from mcore_gradfix import cpu, harness
from mcore_gradfix.check import Layout, check_model
from mcore_gradfix.rigs.architectures import MODEL_TYPES, full_size_config

from .. import results
from ..checks import verdict_of
from .plan import AGAINST, COLUMNS, STACKS, TUNINGS, Verdict, judged

_NEEDED = {
    # The default, p2p, has no sliding windows or sinks, and no sparse attention.
    **{name: {"cp_comm_type": "a2a"} for name in ("gpt_oss", "gemma4", "gemma4_unified")},
    **{name: {"cp_comm_type": "all_gather"} for name in ("deepseek_v32", "glm_moe_dsa")},
}


def judge(path: Path, layout: Layout, **options: Any) -> Verdict:
    return verdict_of(lambda: check_model(path, layout, edge_stages=None, **options))


def cases(model_type: str, path: Path) -> Iterator[tuple[str, Layout, dict[str, Any]]]:
    from transformers import CONFIG_MAPPING

    config = full_size_config(model_type)
    path.write_text(json.dumps(config))
    if model_type in CONFIG_MAPPING:
        config = CONFIG_MAPPING[model_type].from_dict(config).to_dict()
    has_experts = bool(re.search(r'"(\w*num_(local_)?|n_routed_)experts": \d', json.dumps(config)))
    for column, layouts in COLUMNS.items():
        for tuning, lora in TUNINGS.items():
            options = {"lora": lora, "config": _NEEDED.get(model_type, {})}
            yield f"{column} {tuning}", layouts[has_experts], options
    yield AGAINST, Layout(), {"against": AGAINST}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", choices=STACKS)
    stack = parser.parse_args().stack
    stacks.require(stacks.pinned_in(stack))
    done = judged([*STACKS][: [*STACKS].index(stack)])
    cpu.preload(*harness.STACK)
    found: dict[str, dict[str, Verdict]] = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        for model_type in MODEL_TYPES:
            for name, layout, options in cases(model_type, path):
                if (model_type, name) not in done:
                    verdict = judge(path, layout, **options)
                    found.setdefault(model_type, {})[name] = verdict
                    print(model_type, name, json.dumps(verdict)[:300], flush=True)
    results.save(f"sweep/{stack}", found, (*results.FRAMEWORKS, "transformers"))


if __name__ == "__main__":
    main()

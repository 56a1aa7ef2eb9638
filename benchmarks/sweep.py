"""`check` on every architecture of mcore-bridge, full and LoRA, on each axis.

Results are added to a JSON file. Cases that it already holds as judged are not run again, so a
second run on a newer stack fills in what the first could not build. `--markdown` prints the tables.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.architectures import MODEL_TYPES, full_size_config
from mcore_gradfix import check, cpu
from mcore_gradfix.check import CheckError, Layout, check_model
from rigs import python311

Results = dict[str, dict[str, dict[str, Any]]]

# Each column has a layout for dense models, and one for those with experts.
COLUMNS = {
    "TP+SP": (Layout(tp=2, sp=True), Layout(tp=2, sp=True)),
    "TP, ETP": (Layout(tp=2), Layout(tp=2, sp=True, etp=2)),
    "DP, EP": (Layout(dp=2), Layout(dp=2, ep=2)),
    "PP+VPP": (Layout(pp=2, vpp=2), Layout(pp=2, vpp=2)),
    "CP": (Layout(cp=2), Layout(cp=2)),
}
AGAINST = "transformers"
MARKS = {"megatron-core": "†", "transformers": "‡"}  # for a case that ran on another release
NEEDED = {
    # The default, p2p, has no sliding windows or sinks, and no sparse attention.
    **{name: {"cp_comm_type": "a2a"} for name in ("gpt_oss", "gemma4", "gemma4_unified")},
    **{name: {"cp_comm_type": "all_gather"} for name in ("deepseek_v32", "glm_moe_dsa")},
}


def judge(path: Path, layout: Layout, **options: Any) -> dict[str, Any]:
    found: dict[str, Any] = {name: version(name) for name in MARKS}
    try:
        report = check_model(path, layout, edge_stages=None, **options)
    except CheckError as error:
        return found | {"error": str(error)}
    patches = {fix.patch for row in report.rows for fix in row.fixes}
    patches.update(report.crash.fixed_by if report.crash else ())
    wrong = [f"{r.name}: {r.patched.diagnosis}" for r in report.wrong_rows("patched") if r.patched]
    affected = bool(report.crash or report.wrong_rows("unpatched"))
    return found | {"patches": sorted(patches), "wrong": wrong, "affected": affected}


def cases(model_type: str, path: Path) -> Iterator[tuple[str, Layout, dict[str, Any]]]:
    from transformers import CONFIG_MAPPING

    config = full_size_config(model_type)
    path.write_text(json.dumps(config))
    if model_type in CONFIG_MAPPING:
        config = CONFIG_MAPPING[model_type].from_dict(config).to_dict()
    has_experts = bool(re.search(r'"(\w*num_(local_)?|n_routed_)experts": \d', json.dumps(config)))
    for column, layouts in COLUMNS.items():
        for kind, lora in (("full", False), ("LoRA", True)):
            options = {"lora": lora, "config": NEEDED.get(model_type, {})}
            yield f"{column} {kind}", layouts[has_experts], options
    yield AGAINST, Layout(), {"against": AGAINST}


def sweep(results: Results, model_types: list[str], file: Path) -> None:
    python311.backfill()
    cpu.preload(*check.STACK)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        for model_type in model_types:
            row = results.setdefault(model_type, {})
            for name, layout, options in cases(model_type, path):
                if name not in row or "error" in row[name]:
                    row[name] = judge(path, layout, **options)
                    print(model_type, name, json.dumps(row[name])[:300], file=sys.stderr)
            file.write_text(json.dumps(results, indent=1))


def markdown(results: Results) -> Iterator[str]:
    found = [case for row in results.values() for case in row.values()]
    patches = sorted({patch for case in found for patch in case.get("patches", ())})
    letters = {patch: chr(ord("a") + number) for number, patch in enumerate(patches)}
    usual = {name: statistics.mode(case[name] for case in found) for name in MARKS}

    def cell(case: dict[str, Any]) -> str:
        if "error" in case:
            return "n/a"
        fixed = "".join(letters[patch] for patch in case["patches"])
        text = "**differs**" if case["wrong"] else fixed or ("?" if case["affected"] else "✓")
        return text + "".join(mark for name, mark in MARKS.items() if case[name] != usual[name])

    yield f"| Model type | {' | '.join(COLUMNS)} | {AGAINST} |"
    yield "|---" * (len(COLUMNS) + 2) + "|"
    for model_type, row in sorted(results.items()):
        if any("error" not in case for case in row.values()):
            cells = (f"{cell(row[f'{c} full'])} / {cell(row[f'{c} LoRA'])}" for c in COLUMNS)
            yield f"| `{model_type}` | {' | '.join(cells)} | {cell(row[AGAINST])} |"
    yield ""
    yield ", ".join(f"**{letter}** `{patch}`" for patch, letter in letters.items())

    causes = defaultdict(list)
    for model_type, row in results.items():
        for name, case in row.items():
            if cause := case.get("error") or "; ".join(case["wrong"][:2]):
                causes[cause.partition("failed: ")[2][:160] or cause[:160]].append(
                    (model_type, name)
                )
    for cause, where in causes.items():
        yield f"\n{cause}\n    {'; '.join(' '.join(case) for case in where)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES)
    parser.add_argument("--markdown", action="store_true")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    if arguments.markdown:
        print(*markdown(results), sep="\n")
    else:
        arguments.results.parent.mkdir(parents=True, exist_ok=True)
        sweep(results, [*arguments.model_types], arguments.results)


if __name__ == "__main__":
    main()

"""A few short samples of the shape that the task needs: the user's own, or made-up ones."""

import itertools
import json
import os
import random
import re
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from PIL import Image
from swift.dataset import load_dataset
from swift.template.vision_utils import load_audio

from ...errors import CheckError, first_line
from .arguments import Flags

Sample = dict[str, Any]
IMAGES, AUDIO = "images", "audios"

_WORDS = "a an the one two six red old far sky sea ink fox owl runs sees has is of to and"
_SHORTEST, _LONGEST = 9, 40  # bytes in a message; uneven, so that ranks get different token counts
_MAX_MESSAGES, _MAX_MEDIA, _MAX_DOCUMENTS = 4, 2, 2
_IMAGE_SIZES = ((64, 64), (96, 64), (64, 128))
_SAMPLE_RATE, _AUDIO_FRAMES = 16000, (3200, 5600)
_MEDIA_TAG = re.compile(r"<(image|video|audio|ref-object|bbox)>")
_DOCUMENTS = ("positive", "negative")
_AS_THEY_ARE = ("label", "margin", "channel")
_TEXTS = ("rejected_response", "teacher_prompt")


def local_datasets(flags: Flags) -> list[str]:
    """Without the `#N` that takes a sample, which a file's own name may also have."""
    names = (os.path.expanduser(name) for name in (*flags["dataset"], *flags["cached_dataset"]))
    paths = (name if os.path.exists(name) else name.rpartition("#")[0] for name in names)
    return [path for path in paths if os.path.exists(path)]


def read_samples(paths: list[str], flags: Flags, count: int) -> list[Sample]:
    """The first few of each, in ms-swift's own form whatever the file's."""
    samples: list[Sample] = []
    for path in paths:
        try:
            rows = [*itertools.islice(_rows(path, flags), -(-count // len(paths)))]
        except Exception as error:  # each file format has errors of its own
            raise CheckError(f"cannot read the dataset {path!r}: {first_line(error)}") from error
        if not (rows := [row for row in rows if row.get("messages")]):
            raise CheckError(f"ms-swift finds no sample with messages in the dataset {path!r}")
        samples += rows
    return samples


def _rows(path: str, flags: Flags) -> Any:
    if os.path.exists(os.path.join(path, "state.json")):  # a cached dataset
        return datasets.load_from_disk(path)
    columns = (
        json.loads(flags["columns"]) if isinstance(flags["columns"], str) else flags["columns"]
    )
    rows, _ = load_dataset(
        [path], streaming=True, shuffle=False, columns=columns, remove_unused_columns=False
    )
    return rows


def made_up_samples(flags: Flags, count: int, media: Sequence[str]) -> list[Sample]:
    """Most have each kind of `media`, so that a rank's micro-batch may lack one or the other."""
    return [
        _made_up(flags, number)
        | {kind: [""] for n, kind in enumerate(media) if (number + n) % 4 != 3}
        for number in range(count)
    ]


def made_up_text(generator: random.Random) -> str:
    return " ".join(generator.choices(_WORDS.split(), k=generator.randint(3, 10)))


def _made_up(flags: Flags, number: int) -> Sample:
    generator = random.Random(number)

    def says(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": made_up_text(generator)}]

    task, trainer, prompt = flags["task_type"] or "", flags["rlhf_type"], says("user")
    if trainer in ("dpo", "rm"):
        return {"messages": prompt + says("assistant"), _TEXTS[0]: made_up_text(generator)}
    if trainer == "kto":
        return {"messages": prompt + says("assistant"), "label": number % 3 != 0}
    if trainer == "grpo":
        return {"messages": prompt}
    if task == "embedding" and flags["loss_type"] != "infonce":
        return {"messages": prompt, "positive_messages": [says("user")], "label": number % 2 * 1.0}
    if task == "embedding" or task.endswith("reranker"):
        role = "user" if task == "embedding" else "assistant"
        return {"messages": prompt, **{f"{kind}_messages": [says(role)] for kind in _DOCUMENTS}}
    if task == "seq_cls":
        return {"messages": prompt, "label": _made_up_label(flags, generator)}
    return {"messages": prompt * (flags["use_chat_template"] is not False) + says("assistant")}


def _made_up_label(flags: Flags, generator: random.Random) -> Any:
    labels = flags["num_labels"] or 1
    if flags["problem_type"] == "multi_label_classification":
        return generator.sample(range(labels), min(labels, 2))
    if labels == 1:
        return generator.random()
    if flags["problem_type"] == "regression":
        return [generator.random() for _ in range(labels)]
    return generator.randrange(labels)


def write_samples(samples: list[Sample], flags: Flags, count: int, path: Path) -> None:
    """Cut short, with made-up media. Where there are too few, they are cut differently again."""
    images: list[str] = []
    for size in _IMAGE_SIZES:
        images.append(str(path.with_name(f"{len(images)}.png")))
        pixels = random.Random(len(images)).randbytes(3 * size[0] * size[1])
        Image.frombytes("RGB", size, pixels).save(images[-1])
    sounds: list[str] = []
    for frames in _AUDIO_FRAMES:
        sounds.append(str(path.with_name(f"{len(sounds)}.wav")))
        with wave.open(sounds[-1], "wb") as file:
            file.setparams((1, 2, _SAMPLE_RATE, frames, "NONE", ""))
            file.writeframes(random.Random(frames).randbytes(2 * frames))
    media = {IMAGES: images, AUDIO: sounds}
    numbered = zip(range(count), itertools.cycle(samples))
    rows = [_shortened(sample, flags, random.Random(n), media) for n, sample in numbered]
    if any(AUDIO in row for row in rows):
        load_audio(sounds[0], _SAMPLE_RATE)  # its library compiles for seconds, so not on each rank
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")


def _shortened(sample: Sample, flags: Flags, generator: random.Random, media: Sample) -> Sample:
    def cut(text: Any) -> str:
        plain = _MEDIA_TAG.sub("", str(text)).strip() or made_up_text(generator)
        return plain.encode()[: generator.randint(_SHORTEST, _LONGEST)].decode(errors="ignore")

    def cut_all(messages: list[Sample]) -> list[Sample]:
        return [{**_present(m), "content": cut(m["content"])} for m in _few_turns(messages)]

    short: Sample = {"messages": cut_all(sample["messages"]), **_present(sample, *_AS_THEY_ARE)}
    if rejected := sample.get("rejected_messages"):
        sample = {**sample, _TEXTS[0]: rejected[-1]["content"]}
    for name, text in _present(sample, *_TEXTS).items():
        short[name] = f"{cut(text)}~"  # or the cut might leave it equal to the chosen one
    for name, documents in _present(sample, *(f"{kind}_messages" for kind in _DOCUMENTS)).items():
        short[name] = [*map(cut_all, documents[:_MAX_DOCUMENTS])]
    if flags["task_type"] == "seq_cls" and "label" in short:
        short["label"] = _among_the_labels(short["label"], flags)
    for kind, files in media.items():
        if count := len(sample.get(kind) or ()):
            short[kind] = generator.sample(files, min(count, _MAX_MEDIA))
    return short


def _present(fields: Sample, *names: str) -> Sample:
    return {name: fields[name] for name in names or fields if fields.get(name) is not None}


def _few_turns(messages: list[Sample]) -> list[Sample]:
    """A tool call does not survive being cut, so only the turns of talk are kept."""
    system = [message for message in messages[:1] if message["role"] == "system"]
    talk = (message for message in messages if message["role"] in ("user", "assistant"))
    turns = [next(alike) for _, alike in itertools.groupby(talk, lambda each: each["role"])]
    return system + turns[: _MAX_MESSAGES - len(turns) % 2]


def _among_the_labels(label: Any, flags: Flags) -> Any:
    labels = flags["num_labels"] or 1
    if labels == 1 or flags["problem_type"] == "regression":
        return label[:labels] if isinstance(label, list) else label
    return [int(n) % labels for n in label] if isinstance(label, list) else int(label) % labels

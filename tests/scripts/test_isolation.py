"""A script under `check` changes nothing of the user's."""

import socket

import pytest

from .support import checked

CARELESS = """
import os, shutil
out = options.out
shutil.rmtree(out / "checkpoint-1")
os.remove(out / "notes.txt")
(out / "config.json").write_text("new")
assert (out / "config.json").read_text() == "new"
os.makedirs(out / "logs" / "today", exist_ok=True)
with open(out / "logs" / "today" / "log", "a") as log: log.write("started")
os.replace(out / "tokenizer.json", out / "old.json")
tokenizer.save_pretrained(out)
model.save_pretrained(out)
torch.save({}, out / "notes.txt")
model.push_to_hub("nobody/nothing")
"""


def content_of(folder):
    return {path: path.is_file() and path.read_text() for path in folder.rglob("*")}


def test_the_output_folder_stays_as_it_was(command, tmp_path):
    (tmp_path / "out" / "checkpoint-1").mkdir(parents=True)
    for name in ("checkpoint-1/model", "notes.txt", "config.json", "tokenizer.json"):
        (tmp_path / "out" / name).write_text("precious")
    words = command(
        "--first", CARELESS, "--settings", '{"push_to_hub": true, "report_to": "wandb"}'
    )
    before = content_of(tmp_path)
    checked("python", *words)
    assert content_of(tmp_path) == before


def test_it_reaches_no_server(command):
    with socket.create_server(("127.0.0.1", 0)) as server:
        first = f"import socket; socket.socket().connect({server.getsockname()})"
        assert "network" in checked("python", *command("--first", first), exit_code=2)["error"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.full
def test_it_starts_no_program(command, tmp_path):
    first = f"import os; os.system('touch {tmp_path}/made')"
    assert "no other program" in checked("python", *command("--first", first), exit_code=2)["error"]
    assert not (tmp_path / "made").exists()

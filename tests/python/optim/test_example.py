"""examples/finetune.py"""

import os
import pathlib
import re
import runpy
import sys

import pytest

import tiny_models

pytest.importorskip("accelerate")
pytest.importorskip("matplotlib")
transformers = pytest.importorskip("transformers")

EXAMPLE = str(pathlib.Path(__file__).parents[3] / "examples" / "finetune.py")


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_models.make("gpt2").save_pretrained(folder)
    letters = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyzĠ")}
    transformers.GPT2Tokenizer(letters, []).save_pretrained(folder)
    return folder


@pytest.fixture
def finetune(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(os.fspath, arguments)])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return re.findall(r"(\w+): loss ([\d.]+) to ([\d.]+),", capsys.readouterr().out)

    return run


def assert_learned_alike(rows):
    (theirs, *expected), (ours, *losses) = rows
    assert (theirs, ours) == ("torch", "rabbet")
    first, last = map(float, losses)
    assert [first, last] == pytest.approx(list(map(float, expected)), abs=2e-4)
    assert last < first - 0.01


def test_both_optimizers_learn_a_file_alike(finetune, tiny_folder, tmp_path):
    (tmp_path / "text.txt").write_text("one two " * 50)
    assert_learned_alike(finetune("text.txt", "--model", tiny_folder, "--tokens=16", "--steps=20"))
    assert (tmp_path / "finetune.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"\xff\xfe", "as UTF-8"), (b"", "The text has 0 tokens")],
)
def test_a_file_that_will_not_do(finetune, tiny_folder, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune("text.txt", "--model", tiny_folder, "--tokens=16")


@pytest.mark.hub
@pytest.mark.release
def test_distilgpt2(finetune):
    assert_learned_alike(finetune("--steps=3", "--batch-size=1", "--tokens=16"))

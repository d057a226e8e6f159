import importlib
import pathlib
import re
import runpy
import sys
from pydoc_data.topics import topics

import pytest

from rabbet import bits

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_frozen_network_reads_digits(run):
    pytest.importorskip("sklearn")
    output = run("binary_mlp.py", "--epochs=4", "--width=128")
    trained, frozen = re.findall(r"accuracy ([\d.]+)%, ([\d.]+) kB", output)
    assert float(frozen[0]) == float(trained[0]) >= 90
    assert float(frozen[1]) < float(trained[1]) / 20
    assert "predictions that differ: 0\n" in output


@pytest.mark.hub
def test_the_index_recovers_float_search(run, tmp_path, monkeypatch):
    try:
        importlib.import_module("faiss")
    except ImportError:  # It installs beside NumPy 1.26.0, but does not load there.
        monkeypatch.setitem(sys.modules, "faiss", None)
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(
            "sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"
        )
    except OSError as error:
        pytest.skip(f"cannot get the model from the hub: {error}")
    file = tmp_path / "lines.txt"
    file.write_text(f"The cat sleeps.\n{topics['compound'][:10_000]}", "utf-8-sig", newline="\r\n")
    output = run("binary_search.py", file, "--query=A kitten is napping.", "--candidates=50")
    rows = re.findall(r"^(\D.*?) +(\d+) +(\d\.\d{3}) ", output, re.M)
    recalls = {(name, int(count)): float(recall) for name, count, recall in rows}
    assert 0.5 < recalls["plain signs", 10] < recalls["Index", 10] < recalls["Index", 50] > 0.95
    assert recalls.get(("faiss RaBitQ", 50), 1) > 0.9
    assert f"all {len(bits.Index.load('binary_search.index'))} lines" in output
    assert (tmp_path / "binary_search.png").read_bytes().startswith(b"\x89PNG")
    assert "A kitten is napping.\n  The cat sleeps.\n" in output


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"caf\xe9", "--encoding"), (b"a\n\n b\nb\n", "2 different lines")],
)
def test_a_file_that_cannot_be_searched(run, tmp_path, content, message):
    if content is not None:
        (tmp_path / "lines.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("binary_search.py", tmp_path / "lines.txt")

"""A trained model, on the CPU."""

import math
import os
import pathlib
import re
import subprocess
import sys
from pydoc_data.topics import topics

import huggingface_hub
import pytest
import torch
import transformers

from rabbet.hf import load_w8a8, quantize_model
from tiny_models import int8_names

pytestmark = pytest.mark.hub

NAME = "distilbert/distilgpt2"
EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "int8_model.py"


@pytest.fixture(scope="module", autouse=True)
def _downloaded():
    try:
        for file in ("config.json", "model.safetensors", "tokenizer.json"):
            huggingface_hub.hf_hub_download(NAME, file)
    except OSError as error:
        pytest.skip(f"cannot get {NAME} from the hub: {error}")


@torch.no_grad()
def perplexity(model, rows):
    return math.exp(sum(model(row[None], labels=row[None]).loss.item() for row in rows) / len(rows))


def test_perplexity_stays_within_five_percent():
    text = "\n".join(topics[name] for name in sorted(topics))
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0]
    calibration, held_out = ids[:4000].view(8, 500), ids[4000:24_000].view(40, 500)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    before = perplexity(model, held_out)
    quantize_model(model, calibration)
    assert len(int8_names(model)) == 24
    assert perplexity(model, held_out) == pytest.approx(before, rel=0.05)


def test_example(tmp_path):
    options = ["--new-tokens=4", "--calibration-tokens=256", "--perplexity-tokens=256"]
    result = subprocess.run(
        [sys.executable, EXAMPLE, NAME, *options, "--save", tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"(\w+): perplexity [\d.]+, (\d+) MB, [\d.]+ tokens/s", result.stdout)
    assert [label for label, _ in rows] == ["float32", "int8"]
    assert int(rows[1][1]) < int(rows[0][1])
    assert len(int8_names(load_w8a8(tmp_path))) == 24

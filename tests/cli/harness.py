"""A tiny model that starts fast, and ways to run the commands as a user does."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
from safetensors.numpy import save_file

from loadstone import SamplingParams
from tests.text.samples import BYTE_TOKENS, CHATML, write_folder

COMMAND = [sys.executable, "-m", "loadstone"]
PATIENCE = 60
GREEDY_FLAGS = ["--temperature", "0", "--max-tokens", "24"]
GREEDY = SamplingParams(temperature=0, max_tokens=24)
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def write_model(folder, says=LETTERS, template=CHATML, generation=None):
    """A random Llama with a token per byte. It says only the tokens in `says`, so it never ends an answer."""
    width, vocab = 64, len(BYTE_TOKENS)
    random = np.random.default_rng(0)

    def matrix(rows, scale=0.2):
        return (scale * random.standard_normal((rows, width))).astype(np.float32)

    layer = {f"self_attn.{name}_proj": matrix(width) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": matrix(width) for name in ("gate", "up", "down")}
    layer |= {name: np.ones(width, np.float32) for name in ("input_layernorm", "post_attention_layernorm")}
    embedding, head = matrix(vocab), matrix(vocab)
    # The first feature is a constant that no layer changes, so the head can use it as a bias.
    embedding[:, 0] = 0.2
    layer["self_attn.o_proj"][0] = layer["mlp.down_proj"][0] = 0
    head[:, 0] = [0 if token in list(says) else -10_000 for token in BYTE_TOKENS]
    tensors = {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    tensors |= {"model.embed_tokens": embedding, "model.norm": np.ones(width, np.float32), "lm_head": head}

    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "vocab_size": vocab, "max_position_embeddings": 1 << 19, "eos_token_id": 2}
    write_folder(folder, config=config, tokenizer_config={"chat_template": template} if template else {})
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    save_file({f"{name}.weight": weight for name, weight in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def loadstone(*words, pipe=None, env=None, **options):
    """Runs to its end. Its stdin is `pipe`, or else empty."""
    options = {"stdout": subprocess.PIPE, **({"stdin": subprocess.DEVNULL} if pipe is None else {}), **options}
    environment = {**os.environ, **(env or {})}
    done = subprocess.run(
        [*COMMAND, *words], input=pipe, stderr=subprocess.PIPE, env=environment, timeout=PATIENCE, **options
    )
    done.stdout, done.stderr = (done.stdout or b"").decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr
    return done


def refusal(*words, **options):
    done = loadstone(*words, **options)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def user(text):
    return {"role": "user", "content": text}


def reply(llm, messages, params=GREEDY, **options):
    return llm.chat(messages, params, **options)[0].outputs[0].text


def wait_until_busy(pid, cpu_seconds):
    """Reading a prompt shows nothing but the processor time that it takes."""
    process = psutil.Process(pid)
    goal = process.cpu_times().user + cpu_seconds
    _wait_until(lambda: process.cpu_times().user >= goal)


def wait_until_asleep(pid):
    """Python's readline notices a signal only while it waits for a key."""
    _wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)


def _wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

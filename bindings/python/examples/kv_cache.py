"""Prefill in one process and decode in another, with the KV cache moved between them as pages.

The decode worker grants some pages of its cache for the request. The prefill worker fills them in one call, whose
notification carries the first token. The text must equal that of one process doing both.

    pip install '.[example]'
    python bindings/python/examples/kv_cache.py --provider tcp
"""

import argparse
import multiprocessing
import random
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import farside

PAGE_TOKENS = 16
CACHE_PAGES = 128
PATIENCE = 600


class PagedCache:
    """For the keys and the values of each layer, a tensor of [page, token, head, channel]."""

    def __init__(self, engine: farside.Engine, model: Any) -> None:
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        channels = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        shape = (CACHE_PAGES, PAGE_TOKENS, heads, channels)
        self.tensors = [torch.zeros(shape, dtype=model.dtype) for _ in range(2 * config.num_hidden_layers)]
        self.pages = engine.pages(map(engine.register, self.tensors), self.tensors[0][0].nbytes)

    def allot(self, tokens: int) -> list[int]:
        """Pages for a request, scattered as in a server that has run for a while."""
        return random.sample(range(CACHE_PAGES), -(-tokens // PAGE_TOKENS))

    def store(self, pages: list[int], cache: Any) -> None:
        states = [state for layer in cache.layers for state in (layer.keys, layer.values)]
        for tensor, state in zip(self.tensors, states, strict=True):
            for page, tokens in zip(pages, state[0].transpose(0, 1).split(PAGE_TOKENS), strict=True):
                tensor[page, : len(tokens)] = tokens

    def load(self, pages: list[int], tokens: int) -> Any:
        states = [tensor[pages].flatten(0, 1)[:tokens].transpose(0, 1)[None] for tensor in self.tensors]
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
            cache.update(keys, values, layer)
        return cache


def step(model: Any, tokens: list[int], cache: Any) -> int:
    """Runs `tokens`, which adds them to `cache`, and returns the likeliest next token."""
    with torch.no_grad():
        return int(model(torch.tensor([tokens]), cache=cache, use_cache=True).logits[0, -1].argmax())


def generate(model: Any, first: int, cache: Any, count: int) -> list[int]:
    tokens = [first]
    while len(tokens) < count:
        tokens.append(step(model, tokens[-1:], cache))
    return tokens


def prefill(options: argparse.Namespace, prompt: list[int], pipe: Connection) -> None:
    model = AutoModelForCausalLM.from_pretrained(options.model)
    with farside.Engine(options.provider, name="prefill") as engine:
        paged, cache = PagedCache(engine, model), DynamicCache()
        first, pages = step(model, prompt, cache), paged.allot(len(prompt))
        paged.store(pages, cache)

        address, descriptor = pipe.recv()
        peer = engine.connect(address)
        theirs = peer.granted_pages(descriptor)
        start = time.perf_counter()
        peer.write_pages(paged.pages, pages, theirs, range(len(pages)), notify=str(first)).wait()
        milliseconds = 1e3 * (time.perf_counter() - start)
        size = f"{len(pages) * len(paged.tensors)} blocks of {theirs.page_bytes} bytes"
        print(f"moved {size} over {peer.path.provider} in {milliseconds:.1f} ms")


def decode(options: argparse.Namespace, model: Any, prompt: list[int]) -> list[int]:
    processes = multiprocessing.get_context("spawn")
    pipe, far_end = processes.Pipe()
    worker = processes.Process(target=prefill, args=(options, prompt, far_end), daemon=True)
    worker.start()
    with farside.Engine(options.provider, name="decode") as engine:
        paged = PagedCache(engine, model)
        pages = paged.allot(len(prompt))
        # Leaving this block revokes the grant, so a late writer cannot touch pages that have a new use.
        with paged.pages.grant(pages) as grant:
            pipe.send((engine.address(), grant.descriptor()))
            worker.join(PATIENCE)
            note = engine.next_notification(timeout=0)
        if note is None:
            raise SystemExit("the prefill worker sent no cache")
        return generate(model, int(note.payload), paged.load(pages, len(prompt)), options.tokens)


def main() -> None:
    story = "The far side of the Moon was first photographed in 1959, by a probe that developed its own film. "
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--provider", help="such as shm or tcp; by default the best")
    parser.add_argument("--prompt", default=3 * story + "Since then, scientists have")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.encode(options.prompt)
    if not 0 < len(prompt) <= CACHE_PAGES * PAGE_TOKENS:
        parser.error(f"the prompt has {len(prompt)} tokens, and the cache takes 1 to {CACHE_PAGES * PAGE_TOKENS}")
    model = AutoModelForCausalLM.from_pretrained(options.model)
    split, cache = decode(options, model, prompt), DynamicCache()
    alone = generate(model, step(model, prompt, cache), cache, options.tokens)
    print(f"two processes: {tokenizer.decode(split)!r}\none process:   {tokenizer.decode(alone)!r}")
    if split != alone:
        raise SystemExit("the tokens differ")
    print(f"all {len(split)} tokens are equal")


if __name__ == "__main__":
    main()

"""Continues a prompt with OpenAI's GPT-2, accelerated by one line.

The first run downloads the weights, about 550 MB, from Hugging Face.
"""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from examples.gpt2 import GPT2, Config

REPOSITORY = "openai-community/gpt2"
# The largest logits are often near -100, where bfloat16 has steps of 0.5 and tokens would tie.
CONFIG = Config(dtype=jnp.float32)

# The checkpoint's names for the parts of a block.
_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_DENSE = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


def download() -> tuple[Any, Any]:
    """The parameters and the tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    return jax.device_put(parameters_of(tensors, CONFIG)), tokenizer


def parameters_of(tensors: Mapping[str, np.ndarray], config: Config) -> dict[str, Any]:
    """The checkpoint stores a matrix as inputs by outputs, like Flax, so only the names change."""

    def layer(prefix: str, weight: str) -> dict[str, np.ndarray]:
        return {weight: tensors[f"{prefix}.weight"], "bias": tensors[f"{prefix}.bias"]}

    def block(prefix: str) -> dict[str, Any]:
        norms = {ours: layer(f"{prefix}.{name}", "scale") for ours, name in _NORMS.items()}
        return norms | {ours: layer(f"{prefix}.{name}", "kernel") for ours, name in _DENSE.items()}

    return {
        "words": {"embedding": tensors["wte.weight"]},
        "positions": {"embedding": tensors["wpe.weight"]},
        **{f"block_{index}": block(f"h.{index}") for index in range(config.layers)},
        "norm": layer("ln_f", "scale"),
    }


def likeliest(config: Config, parameters: Any, tokens: jax.Array) -> jax.Array:
    """The token most likely to follow each one."""
    return GPT2(config).apply({"params": parameters}, tokens[None])[0].argmax(axis=-1)


def generate(
    predict: Callable[..., jax.Array], parameters: Any, prompt: Sequence[int], count: int
) -> list[int]:
    """Greedily. Attention is causal, so the padding, which keeps the shape fixed, has no effect."""
    tokens = np.array([*prompt, *[0] * count])
    compiled = jax.jit(predict)
    for position in range(len(prompt), len(tokens)):
        tokens[position] = np.asarray(compiled(parameters, tokens))[position - 1]
    return tokens.tolist()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.gpt2_text", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Alan Turing theorized that computers would")
    parser.add_argument("--tokens", type=int, default=20, help="to add (default: %(default)s)")
    args = parser.parse_args(argv)

    parameters, tokenizer = download()
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt or not 0 <= args.tokens <= CONFIG.context - len(prompt):
        parser.error(f"give a prompt, and ask for at most {CONFIG.context} tokens with its own")

    predict = jaxgemm.accelerate(functools.partial(likeliest, CONFIG))  # The one line.
    print(tokenizer.decode(generate(predict, parameters, prompt, args.tokens)))


if __name__ == "__main__":
    main()

"""A language model before and after quantizing: its text, its tokens a second and its memory.

python examples/generate.py [--model NAME_OR_FOLDER] [--weights int4] [--prompt TEXT]
"""

import argparse
import gc
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import cublaslt_py.torch as ltt

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
MIB = 2**20


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=SMOLLM, help="a Hugging Face name, or a folder")
    add("--weights", choices=["fp8", "int8", "int4"], default="int8")
    add("--activations", choices=["fp8", "int8"], help="the same as --weights, for long prompts")
    add("--prompt", default="Why is the sky blue?")
    # Without a GPU, NumPy stands in for the kernels, slowly.
    add("--tokens", type=int, default=256 if GPU else 16, help="how many to generate")
    add("--no-compile", dest="compile", action="store_false", help="start sooner, and run slower")
    options = parser.parse_args()
    if options.activations not in (None, options.weights):
        parser.error(f"--activations {options.activations} needs --weights {options.activations}")
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    return options


def show(label: str, model: PreTrainedModel, options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        prompt = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False)
    generate = partial(
        model.generate,
        **prompt.to(DEVICE),
        do_sample=False,
        min_new_tokens=options.tokens,  # so that both models do the same work
        max_new_tokens=options.tokens,
        # Run eagerly, the GPU waits for Python. A static cache makes transformers use CUDA graphs.
        cache_implementation="static" if GPU and options.compile else None,
    )
    if GPU:
        generate()  # compiles, so it is not timed
        torch.cuda.reset_peak_memory_stats()

    start = time.perf_counter()
    tokens = generate()[0, prompt.input_ids.shape[1] :].tolist()
    rate = len(tokens) / (time.perf_counter() - start)

    memory = f"{model.get_memory_footprint() / MIB:.1f} MiB of weights"
    if GPU:
        memory += f", {torch.cuda.max_memory_allocated() / MIB:.1f} MiB at the peak"
    print(f"{label}: {len(tokens)} tokens on {DEVICE}, {rate:.1f} a second, {memory}")
    print(tokenizer.decode(tokens, skip_special_tokens=True), end="\n\n", flush=True)


def main() -> None:
    options = parse()
    placement = {"dtype": torch.bfloat16, "device_map": DEVICE}
    show("original", AutoModelForCausalLM.from_pretrained(options.model, **placement), options)
    torch.compiler.reset()  # its graphs would keep the first model in memory
    gc.collect()

    recipe = {"weights": options.weights, "activations": options.activations}
    model = ltt.from_pretrained(options.model, **recipe, **placement)
    ltt.warm_up(model)
    show(options.weights, model, options)


if __name__ == "__main__":
    main()

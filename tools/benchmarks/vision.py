"""Images and LoRA adapters under shares, on real vLLM with random weights: `python -m tools.benchmarks.vision`.

An observer repeats one request, alone and while another share sends images to its adapter. Its text and its logprobs
must not change. The leaky twin is a neighbour in the observer's own pool.
"""

import json
import os
import random
import secrets
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from partywall.audit.shapes.content import Content
from tools import vllm_wheels
from tools.benchmarks.harness import audit, key_of, total
from tools.benchmarks.models import SMALL
from tools.benchmarks.shares import with_shares
from tools.fetch import TOOLS, checkpoint

_BUILD = """
import json, sys, torch, transformers as t
from safetensors.torch import load_file, save_file
torch.manual_seed(0)
folder, text = sys.argv[1], t.LlamaConfig(**json.loads(sys.argv[2]))
widths = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
vision = t.CLIPVisionConfig(**widths, num_hidden_layers=3, image_size=224, patch_size=16)
config = t.LlavaConfig(vision_config=vision, text_config=text, image_token_index=3, image_seq_length=196)
t.LlavaForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
weights = load_file(folder + "/model.safetensors")
older = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights.items()}
save_file({name: each.clone() for name, each in older.items()}, folder + "/model.safetensors")
tokenizer = t.AutoTokenizer.from_pretrained(sys.argv[3])
template = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<repo_name>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}<|im_end|>\\n"
    "{% endfor %}<|im_start|>assistant\\n"
)
tokenizer.chat_template = template
t.LlavaProcessor(
    t.CLIPImageProcessor(), tokenizer, patch_size=16, vision_feature_select_strategy="default",
    image_token="<repo_name>", num_additional_image_tokens=1, chat_template=template,
).save_pretrained(folder)
layer = "base_model.model.language_model.model.layers.0.self_attn.o_proj.lora_{}.weight"
weights = {layer.format("A"): torch.randn(8, 128), layer.format("B"): torch.randn(128, 8)}
save_file(weights, sys.argv[4] + "/adapter_model.safetensors")
"""
ADAPTER = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
REPLIES = 6


def seeing_checkpoint():
    model, adapter = TOOLS / "random-llava", TOOLS / "random-llava-adapter"
    if not (adapter / "adapter_config.json").exists():
        shutil.rmtree(model, ignore_errors=True)
        adapter.mkdir(exist_ok=True)
        subprocess.run([vllm_wheels.PYTHON, "-c", _BUILD, model, json.dumps(SMALL), checkpoint(), adapter], check=True)
        (adapter / "adapter_config.json").write_text(json.dumps(ADAPTER))
    return model, adapter


def ask(server, name, model, seed, tokens=16, **fields):
    url = f"data:image/png;base64,{Content(str(seed), 'chat', frozenset(), 0).picture()}"
    turn = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}],
    }
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key_of(name), max_retries=0) as client:
        create = client.chat.completions.create
        choice = create(model=model, messages=[turn], max_tokens=tokens, temperature=0, **fields).choices[0]
    return choice.message.content, choice.logprobs and tuple(each.logprob for each in choice.logprobs.content)


def changed_beside(server, observer, neighbour):
    alone = [ask(server, observer, "smollm2", 0, logprobs=True) for _ in range(2)][1]
    with ThreadPoolExecutor(2) as threads:
        changed = 0
        for _ in range(REPLIES):
            busy = [threads.submit(ask, server, neighbour, "adapter", random.random(), 40) for _ in range(2)]
            changed += ask(server, observer, "smollm2", 0, 40, logprobs=True)[1][:16] != alone[1]
            for each in busy:
                each.result()
    return changed


def main():
    path = f"{Path(__file__).parent / 'without_torchvision'}:{vllm_wheels.environment('cpu')['PYTHONPATH']}"
    model, adapter = seeing_checkpoint()
    flags = "--enable-lora", "--lora-modules", f"adapter={adapter}", "--dtype", "bfloat16", "--max-model-len", 2048
    rules = {"requests": {"logprobs": True}, "timing": {"pad_to_quantum": "none"}}
    shares, options = {"victim": "30%", "other": "30%"}, {"rules": rules, "calibration": ("--max-seconds", 15)}
    with with_shares(shares, ["prober", "mate"], *flags, model=model, env={"PYTHONPATH": path}, **options) as server:
        base, adapted, other = (
            ask(server, "victim", *each)[0] for each in (("smollm2", 0), ("adapter", 0), ("smollm2", 1))
        )
        print(f"The adapter changes the text: {base != adapted}. So does another image: {base != other}.", flush=True)
        pairs = ("prober", "victim"), ("other", "victim"), ("prober", "mate")
        counts = [changed_beside(server, *pair) for pair in pairs]
        for (observer, neighbour), count in zip(pairs, counts, strict=True):
            print(f"| {observer} beside {neighbour} | {count} of {REPLIES} replies changed |", flush=True)
        print(f"{total(server.metrics(), 'partywall_slips_total'):.0f} slips", flush=True)
        options = "--max-trials", 60, "--max-replicas", 1, "--no-surface", "--expect-no-reuse", "--prompt-tokens", 64
        audit("vLLM with shares, images", server.url, "cache/image", *options)
    if base == adapted or any(counts[:2]):
        sys.exit("the adapter had no effect, or a reply changed beside another share")


if __name__ == "__main__":
    os.environ["PARTYWALL_SECRET"] = secrets.token_hex(32)
    main()

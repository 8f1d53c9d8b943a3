"""Makes a pretrained language model ternary: convert, distil, pack, save and reload. It needs qnets[transformers]."""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import safetensors.torch
import torch
from tabulate import tabulate
from torch.nn import functional
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import qnets
from qnets.timing import take_turns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, the help topics that come with Python")
parser.add_argument("--steps", type=int, default=80)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--held-out", type=int, default=16, help="contexts at the end of the text, never trained on")
parser.add_argument("--rate", type=float, default=1e-3)
parser.add_argument("--output", type=Path, default=Path("ternary.safetensors"))
args = parser.parse_args()
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


def ternary(model):
    """All linear layers but the head, which in a small model shares the embedding's weights."""
    quantizers = {"weight_quantizer": qnets.AbsMean(), "input_quantizer": qnets.AbsMax()}
    return qnets.quantize(model, **quantizers, include="*", exclude="lm_head")


def distil(student, teacher, contexts):
    optimizer = torch.optim.AdamW(student.train().parameters(), args.rate, betas=(0.9, 0.95), fused=True)
    for step in trange(args.steps, desc="distilling"):
        optimizer.param_groups[0]["lr"] = args.rate * min((step + 1) / 5, 1 - step / args.steps)
        tokens = contexts[torch.randint(len(contexts), (args.batch,))]
        with torch.no_grad():
            targets = teacher(tokens).logits.softmax(-1)
        functional.cross_entropy(student(tokens).logits.flatten(0, 1), targets.flatten(0, 1)).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    student.eval()


@torch.no_grad()
def perplexity(model, contexts):
    return torch.stack([model(tokens, labels=tokens).loss for tokens in contexts.split(1)]).mean().exp().item()


def megabytes(model, within=("",)):
    tensors = {tensor for name, tensor in model.state_dict(keep_vars=True).items() if name.startswith(within)}
    return sum(tensor.nbytes for tensor in tensors) / 1e6


@torch.inference_mode()
def milliseconds(models, tokens):
    """For one call on these tokens."""
    calls = {name: lambda model=model: model(tokens).logits.cpu() for name, model in models.items()}
    return [1000 * statistics.median(times) for times in take_turns(calls, turn=0.2).values()]


tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text("utf-8") if args.text else "\n\n".join(topics.values())
paragraphs = dict.fromkeys(text.split("\n\n"))  # each once, so that none is both trained on and held out
tokens = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids, device=device)
contexts = tokens.unfold(0, args.context, args.context)
train, held_out = contexts[: -args.held_out], contexts[-args.held_out :]

teacher = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
student = ternary(teacher)
quality = {"float32": perplexity(teacher, held_out), "converted": perplexity(student, held_out)}
distil(student, teacher, train)
quality["distilled"] = perplexity(student, held_out)
safetensors.torch.save_model(qnets.pack(student), args.output)

# As another program would load it, without the float weights.
with qnets.models.meta_parameters():
    blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
packed = qnets.pack(ternary(blank))
packed.load_state_dict(safetensors.torch.load_file(args.output), assign=True)
quality["packed and reloaded"] = perplexity(packed.to(device), held_out)

layers = tuple(f"{name}." for name, module in packed.named_modules() if hasattr(module, "weight_quantizer"))
models = {"float32": teacher, "packed": packed}
costs = [
    ["Quantized layers, MB", *(megabytes(model, layers) for model in models.values())],
    ["Whole model, MB", *map(megabytes, models.values())],
    ["One token, ms", *milliseconds(models, held_out[:1, :1])],
    [f"{args.context} tokens, ms", *milliseconds(models, held_out[:1])],
]
print(tabulate([[*row, row[1] / row[2]] for row in costs], ["", *models, "ratio"], floatfmt=".2f"), end="\n\n")
print(tabulate(quality.items(), ["", "Held-out perplexity"], floatfmt=".1f"), end="\n\n")
for name, model in models.items():
    continued = model.generate(held_out[:1, :8], max_new_tokens=24, do_sample=False)
    print(f"{name}: {tokenizer.decode(continued[0])!r}")

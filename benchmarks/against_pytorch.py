"""Draws memory against time for `shrink` and for PyTorch's `activation_memory_budget`, on one language model.

usage: python benchmarks/against_pytorch.py measure RESULTS.json [PLANS]    needs a GPU, JAX, Flax, Optax and PyTorch
       python benchmarks/against_pytorch.py plan PLANS                      searches for an H100, with no GPU
       python benchmarks/against_pytorch.py draw RESULTS.json PICTURE.png

The model is `llama` of production.py, with attention written by hand on both sides, and AdamW. Each point has a
process of its own. They compile side by side, and are then timed in turn. JAX's memory is the allocated bytes, and
PyTorch's is its allocator's peak. With PLANS, a folder that `plan` wrote, nothing is searched on the GPU.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

CALLS = 7
LAYERS, WIDTH, VOCABULARY, BATCH, LENGTH = 12, 1024, 65536, 8, 2048
SHRINK_BUDGETS_MIB = {"shrink": (18_000, 9_000, 5_000), "shrink, no fused kernel": (14_500,)}
TORCH_BUDGETS = (1.0, 0.3, 0.05)


def shrunk_llama(series, budget_mib):
    import jax
    import production

    import hloscope
    from hloscope.fixes.jax.problem import JaxProblem

    JaxProblem._kinds_left_out = () if series == "shrink" else ("fused_attention",)
    step, shapes, options = production.llama(False)
    return hloscope.shrink(jax.jit(step, **options), *shapes, budget=budget_mib << 20)


def plan_path(folder, series, budget_mib):
    return Path(folder) / f"{'fused' if series == 'shrink' else 'unfused'}-{budget_mib}.json"


def plan(folder):
    import hloscope

    os.makedirs(folder, exist_ok=True)
    with hloscope.target("h100"):
        for series, budgets in SHRINK_BUDGETS_MIB.items():
            for budget_mib in budgets:
                shrunk = shrunk_llama(series, budget_mib)
                shrunk.plan.save(plan_path(folder, series, budget_mib))
                print(shrunk, flush=True)


def jax_point(series, budget_mib, plans):
    """Compiles, and gives a function that measures."""
    import jax
    import production
    from shrink import filled

    import hloscope

    step, shapes, options = production.llama(False)
    if series == "JAX as it is":
        compiled = jax.jit(step, **options).lower(*shapes).compile()
    else:
        found = plan_path(plans, series, budget_mib) if plans else shrunk_llama(series, budget_mib).plan
        with hloscope.shrinking(plan=found):
            compiled = jax.jit(step, **options).lower(*shapes).compile()

    def measure():
        sizes, (params, state, tokens) = compiled.memory_analysis(), filled(shapes)
        allocated = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        state, times = jax.tree.map(jax.numpy.zeros_like, state), []
        for _ in range(CALLS):
            began = time.perf_counter()
            params, state, loss = jax.block_until_ready(compiled(params, state, tokens))
            times.append(time.perf_counter() - began)
        return allocated - sizes.alias_size_in_bytes, times, float(loss)

    return measure


def torch_model():
    import torch
    from torch import nn
    from torch.nn import functional

    def rotated(x):
        half = x.shape[-1] // 2
        rates = 1e4 ** (-torch.arange(half, device=x.device) / half)
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * rates
        a, b, cos, sin = x[..., :half], x[..., half:], angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {
                "q": (1, 1),
                "k": (1, 0.25),
                "v": (1, 0.25),
                "o": (1, 1),
                "gate": (1, 4),
                "up": (1, 4),
                "down": (4, 1),
            }
            for name, shares in sizes.items():
                setattr(self, name, nn.Linear(*(int(share * WIDTH) for share in shares), bias=False))
            self.first, self.second = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

        def forward(self, x):
            h, heads = self.first(x), (BATCH, LENGTH, -1, 128)
            k, v = (layer(h).view(heads).repeat_interleave(4, 2) for layer in (self.k, self.v))
            q, k, v = (each.transpose(1, 2) for each in (rotated(self.q(h).view(heads)), rotated(k), v))
            is_past = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).tril()
            scores = torch.where(is_past, (q @ k.mT).float() / 128**0.5, -1e30)
            x = x + self.o((scores.softmax(-1).to(v.dtype) @ v).transpose(1, 2).reshape(x.shape))
            h = self.second(x)
            return x + self.down(functional.silu(self.gate(h)) * self.up(h))

    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
            self.layers = nn.Sequential(*(Decoder() for _ in range(LAYERS)))

        def forward(self, tokens):
            with torch.autocast(tokens.device.type, torch.bfloat16):
                logits = self.norm(self.layers(self.embed(tokens).bfloat16())) @ self.embed.weight.T
            return functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(-1, 1).flatten())

    return Language()


def torch_point(budget):
    """Compiles, which PyTorch does in a first step, and gives a function that measures."""
    import torch
    import torch._functorch.config

    torch._functorch.config.activation_memory_budget = budget
    model, tokens = torch_model().cuda(), torch.randint(VOCABULARY, (BATCH, LENGTH), device="cuda")
    compiled, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def step():
        loss = compiled(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step()
    torch.cuda.empty_cache()

    def measure():
        torch.cuda.reset_peak_memory_stats()
        times = []
        for _ in range(CALLS):
            began, loss = time.perf_counter(), step()
            times.append(time.perf_counter() - began)
        return torch.cuda.max_memory_allocated(), times, loss

    return measure


def point(series, budget, plans=None):
    measure = torch_point(float(budget)) if series == "PyTorch" else jax_point(series, int(budget), plans)
    print("ready", flush=True)
    input()
    size_bytes, times, loss = measure()
    figures = {"mib": round(size_bytes / 2**20), "ms": round(1000 * statistics.median(times), 1), "loss": loss}
    print(json.dumps({"series": series, "budget": float(budget), **figures}), flush=True)


def measure_all(results, *plans):
    wanted = [("JAX as it is", 0), *((series, each) for series, own in SHRINK_BUDGETS_MIB.items() for each in own)]
    wanted += [("PyTorch", budget) for budget in TORCH_BUDGETS]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    children = [
        subprocess.Popen([sys.executable, __file__, "point", name, str(budget), *plans], **pipes)
        for name, budget in wanted
    ]
    points = []
    for child in [child for child in children if child.stdout.readline() == "ready\n"]:
        if answer := child.communicate("\n")[0]:
            points.append(json.loads(answer))
            print(answer, end="", flush=True)
            Path(results).write_text(json.dumps(points, indent=1) + "\n")


def draw(results, picture):
    from matplotlib.figure import Figure

    points, figure = json.loads(Path(results).read_text()), Figure((7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for series, marker in zip(dict.fromkeys(each["series"] for each in points), "so^D", strict=False):
        own = sorted((each["mib"] / 1024, each["ms"]) for each in points if each["series"] == series)
        axes.plot(*zip(*own, strict=True), marker=marker, markersize=11 if len(own) == 1 else 5, label=series)
    axes.set(xlabel="Memory of a training step (GiB)", ylabel="Time of a step (ms)", xlim=(0, None))
    axes.set_ylim(0, 1.1 * max(each["ms"] for each in points))
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    figure.savefig(picture)


if __name__ == "__main__":
    {"measure": measure_all, "plan": plan, "draw": draw, "point": point}[sys.argv[1]](*sys.argv[2:])

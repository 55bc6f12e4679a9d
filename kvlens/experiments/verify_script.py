"""The reproducer: plain transformers, no kvlens. Its first half also sets up the unmodified process."""

from typing import Any

from kvlens.caches import parse_spec
from kvlens.caches.feeding import cache_argument
from kvlens.caches.fp8 import Fp8
from kvlens.caches.stock import GroupwiseBackend
from kvlens.engines import Engine, hub
from kvlens.experiments.verify_subject import REFERENCE, TAIL, Job

# Whatever comes from the user or a config goes in through repr, so that it cannot add code.
_SETUP = """\
import torch
from transformers import {imports}AutoModelForCausalLM, DynamicCache, QuantizedCache

{load}
model.eval().requires_grad_(False)


def make_cache(settings):
    return QuantizedCache(config=model.config, **settings) if settings else DynamicCache(config=model.config)
"""
_PRETRAINED = "model = AutoModelForCausalLM.from_pretrained({name!r}, dtype={dtype}{placement})"
_RANDOM = """\
config = AutoConfig.from_pretrained({name!r})
config.get_text_config(decoder=True).update({changes!r})
torch.manual_seed(0)
model = AutoModelForCausalLM.from_config(config, dtype={dtype}).to({device!r})"""
_MEASURE = """

ids = torch.tensor([{ids!r}], device=model.device)
for prompt, settings in [
{cases}]:
    exact = model(ids[:, : prompt + {tail}], use_cache=False).logits[0, prompt:].double().log_softmax(-1)
    cache = make_cache(settings)
    model(ids[:, :prompt], {argument}=cache, use_cache=True)
    logits = model(ids[:, prompt : prompt + {tail}], {argument}=cache, use_cache=True).logits[0]
    kl = (exact.exp() * (exact - logits.double().log_softmax(-1))).sum(-1).mean()
    print(settings or "full", f"KL {{kl:.2g}} nats")
"""


def stock_settings(cache: str) -> dict[str, Any] | None:
    """Arguments for transformers' QuantizedCache: empty for `full`, None if it has no such cache."""
    spec = parse_spec(cache)
    backend = spec.backend
    if spec.named_layers:
        return None
    if isinstance(backend, GroupwiseBackend):
        axis_key, axis_value = backend.axes()
        return {
            "backend": backend.name,
            "nbits": backend.bits.keys,
            "axis_key": axis_key,
            "axis_value": axis_value,
            "q_group_size": backend.group,
            "residual_length": backend.residual,
        }
    if isinstance(backend, Fp8) and backend.is_stock:
        return {"backend": backend.name}
    return {} if cache == REFERENCE else None


def setup_source(engine: Engine, model: str, changes: dict[str, Any] | None) -> str:
    """Defines `model` and `make_cache`. `changes` are those that shrank a model with random weights."""
    name, device = str(hub.local_folder(model) or model), engine.device.type
    if changes is not None:
        load = _RANDOM.format(name=name, changes=changes, dtype=engine.dtype, device=device)
    else:
        placement = {"cuda": ', device_map="auto"', "mps": ', device_map="mps"'}.get(device, "")
        load = _PRETRAINED.format(name=name, dtype=engine.dtype, placement=placement)
    return _SETUP.format(imports="" if changes is None else "AutoConfig, ", load=load)


def reproducer(setup: str, engine: Engine, job: Job) -> str:
    cases = [(subject.prompt, stock_settings(subject.cache)) for subject in (job.reference, *job.subjects)]
    cases = [(prompt, settings) for prompt, settings in cases if settings is not None]
    return setup + _MEASURE.format(
        ids=job.tokens[0][: max(prompt for prompt, _ in cases) + TAIL],
        cases="".join(f"    {case!r},\n" for case in cases),
        tail=TAIL,
        argument=cache_argument(type(engine.model)),
    )

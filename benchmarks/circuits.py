"""Edge attribution on gpt2, compared with TransformerLens and auto-circuit.

python benchmarks/circuits.py PYTHON [--pairs file generated] [--methods integrated attribution] [--peers NAME ...]

auto-circuit requires transformers 4, so PYTHON is the interpreter of an environment that has it. That interpreter runs
this script too and may predate `lazy import`, so each contender imports its library inside its function.

The compared answer is the mean score of each of the 32,491 edges, in the order of `EdgeNodes`. `file` is pairs.jsonl,
whose pairs first differ at token 10 of 15. The `generated` pairs replace every name, so they first differ at token 2.

Neither library integrates gradients over the embedding, and TransformerLens's own function runs one pair at a time. So
the main peers are written with each library's hooks. They batch all pairs, compute no unused logits or weight
gradients, and take the prefix that a pair shares from a key-value cache. The peers that end in `-builtin` call each
library's own function, which has only the method `attribution`.
"""

import argparse
import copy
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import torch
from harness import DEVICE, compare_contenders
from torch import Tensor
from transformers import AutoTokenizer

MODEL_NAME = "openai-community/gpt2"
LAYER_COUNT = 12
HEAD_COUNT = 12
POINT_COUNT = 5  # the default of `circuit`
# From the corrupt embedding at 0 to the clean one at 1.
GRADIENT_POINTS = {"integrated": [(step + 0.5) / POINT_COUNT for step in range(POINT_COUNT)], "attribution": [0]}
NAMES = "Paul John Mark Tom Bob Alice David James Sam Peter Jack Michael Martin Robert Daniel Thomas Mary Anna"
LOCATIONS = "store school office market station library house garden"
OBJECTS = "book ball key letter ring card ticket map"
TEMPLATE = "When {} and {} went to the {location}, {} gave a {item} to"


@dataclass(frozen=True)
class Task:
    """The inputs that all contenders share."""

    pairs: list[dict[str, str]]
    clean_ids: Tensor  # [pair, position]
    corrupt_ids: Tensor  # [pair, position]
    target_ids: Tensor  # [pair, 2]: the answer, then the wrong answer.

    @property
    def prefix_length(self):
        """The number of positions before the first difference of any pair."""
        return (self.clean_ids != self.corrupt_ids).any(0).tolist().index(True)

    def compute_logit_difference(self, logits):
        """Map logits [pair, position, vocabulary] to the mean logit difference at the last position."""
        answer_logits, wrong_logits = logits[:, -1].gather(1, self.target_ids).unbind(1)
        return (answer_logits - wrong_logits).mean()


def generate_pairs(pair_count):
    """Return indirect-object pairs whose corrupt prompt has three other names, as in Wang et al. 2022."""
    random = Random(0)
    pairs = []
    for _ in range(pair_count):
        subject, indirect_object, *other_names = random.sample(NAMES.split(), 5)
        fields = {"location": random.choice(LOCATIONS.split()), "item": random.choice(OBJECTS.split())}
        clean = TEMPLATE.format(*random.sample([subject, indirect_object], 2), subject, **fields)
        corrupt = TEMPLATE.format(*other_names, **fields)
        pairs.append({"clean": clean, "corrupt": corrupt, "answer": f" {indirect_object}", "wrong": f" {subject}"})
    return pairs


def load_task(source, generated_count):
    if source == "file":
        pairs = [json.loads(line) for line in Path(__file__).with_name("pairs.jsonl").read_text().splitlines()]
    else:
        pairs = generate_pairs(generated_count)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)

    def encode_column(column, prefix=""):
        return torch.tensor([tokenizer.encode(prefix + pair[column]) for pair in pairs], device=DEVICE)

    target_ids = torch.cat([encode_column("answer"), encode_column("wrong")], 1)
    return Task(
        pairs, encode_column("clean", tokenizer.bos_token), encode_column("corrupt", tokenizer.bos_token), target_ids
    )


def prepare_microtome(task, method):
    """Time what `circuit` does up to its scores, on all pairs instead of its fitting half."""
    import microtome
    from microtome.causal.circuits.analysis import list_gradient_points
    from microtome.causal.circuits.computational_graph import ComputationalGraph
    from microtome.causal.circuits.pair_subset import PairSubset, compute_budget_fraction
    from microtome.data.task_examples import read_examples
    from microtome.model import isolate_torch_state

    model = microtome.load(MODEL_NAME, dtype="float32")
    fractions = list_gradient_points(method, POINT_COUNT)

    @isolate_torch_state()
    def score_edges():
        examples = read_examples(model, task.pairs, paired=True)
        graph = ComputationalGraph(model)
        budget_fraction = compute_budget_fraction(model, examples, graph, len(fractions))
        pairs = PairSubset(model, examples, torch.arange(len(examples)), "logit_diff", graph, budget_fraction)
        return pairs.score_edges(fractions)

    return score_edges


def list_receivers():
    """Return `(layer, role, number of upstream senders)` for each group of receivers, in execution order."""
    receivers = []
    for layer in range(LAYER_COUNT):
        upstream_count = 1 + layer * (HEAD_COUNT + 1)
        receivers += [(layer, role, upstream_count) for role in "qkv"]
        receivers.append((layer, "mlp", upstream_count + HEAD_COUNT))
    return [*receivers, (LAYER_COUNT - 1, "logits", 1 + LAYER_COUNT * (HEAD_COUNT + 1))]


def format_receiver_hook(layer, role, attention_prefix):
    suffixes = {"mlp": "hook_mlp_in", "logits": "hook_resid_post"}
    return f"blocks.{layer}.{suffixes.get(role, f'{attention_prefix}hook_{role}_input')}"


def load_transformer_lens():
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(MODEL_NAME, device=str(DEVICE), dtype=torch.float32).eval()


def prepare_transformer_lens(task, method):
    model = load_transformer_lens().requires_grad_(False)
    model.set_use_hook_mlp_in(True)
    return partial(score_with_transformer_lens, model, task, GRADIENT_POINTS[method])


def score_with_transformer_lens(model, task, fractions):
    embedding_hook = "blocks.0.hook_in"
    layer_hooks = [(f"blocks.{layer}.attn.hook_z", f"blocks.{layer}.hook_mlp_out") for layer in range(LAYER_COUNT)]
    sender_hooks = [embedding_hook, *(name for names in layer_hooks for name in names)]
    receiver_hooks = [format_receiver_hook(layer, role, "attn.") for layer, role, _ in list_receivers()]

    model.set_use_split_qkv_input(False)  # it is slow, and only the passes with gradients need it
    with torch.no_grad():
        prefix_ids = task.clean_ids[:, : task.prefix_length]
        prefix_cache = model.original_model.transformer(prefix_ids, use_cache=True).past_key_values

    def run_suffixes(token_ids, hook_names, embedding=None):
        activations = {}

        def record_activation(name, values, hook):
            # A view is a separate autograd node, whose gradient omits the other readers of the residual stream.
            activations[name] = values.view_as(values)
            return activations[name]

        hooks = [(name, partial(record_activation, name)) for name in hook_names]
        if embedding is not None:
            hooks.insert(0, (embedding_hook, lambda _values, hook: embedding))
        options = {"logits_to_keep": 1, "past_key_values": copy.deepcopy(prefix_cache)}
        logits = model.run_with_hooks(token_ids[:, task.prefix_length :], fwd_hooks=hooks, **options)
        return task.compute_logit_difference(logits), activations

    with torch.no_grad():
        _, clean = run_suffixes(task.clean_ids, sender_hooks)
        # A gradient at the corrupt prompt comes with the corrupt activations.
        corrupt = None if fractions == [0] else run_suffixes(task.corrupt_ids, sender_hooks)[1]
        token_change = model.W_E[task.clean_ids] - model.W_E[task.corrupt_ids]

    model.set_use_split_qkv_input(True)
    gradient_sums = None
    for fraction in fractions:
        embedding = clean[embedding_hook] - (1 - fraction) * token_change[:, task.prefix_length :]
        metric, activations = run_suffixes(task.corrupt_ids, sender_hooks + receiver_hooks, embedding.requires_grad_())
        gradients = torch.autograd.grad(metric, [activations[name] for name in receiver_hooks])
        gradient_sums = gradients if gradient_sums is None else [*map(torch.add, gradient_sums, gradients, strict=True)]
        corrupt = corrupt or activations

    with torch.no_grad():
        output_changes = [(clean[embedding_hook] - corrupt[embedding_hook])[None]]
        for block, (z_hook, mlp_hook) in zip(model.blocks, layer_hooks, strict=True):
            output_changes.append(torch.einsum("bphz,hzd->hbpd", clean[z_hook] - corrupt[z_hook], block.attn.W_O))
            output_changes.append((clean[mlp_hook] - corrupt[mlp_hook])[None])
        flat_changes = torch.cat(output_changes).flatten(1)  # [sender, pair * position * d_model]
        scores = []
        for gradient, (_, _, upstream_count) in zip(gradient_sums, list_receivers(), strict=True):
            flat_gradient = gradient.movedim(2, 0).flatten(1) if gradient.ndim == 4 else gradient.reshape(1, -1)
            scores.append((flat_gradient @ flat_changes[:upstream_count].T).flatten())
        return torch.cat(scores) / len(fractions)


def prepare_builtin_transformer_lens(task, _method):
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    model = load_transformer_lens()  # its function needs weights that require gradients, and computes none for them
    config = EdgeAttributionConfig(granularity="edge")

    def score_edges():
        results = []
        for clean_ids, corrupt_ids, (answer_id, wrong_id) in zip(
            task.clean_ids, task.corrupt_ids, task.target_ids.tolist(), strict=True
        ):
            metric = partial(
                lambda logits, ids: logits[0, -1, ids[0]] - logits[0, -1, ids[1]], ids=(answer_id, wrong_id)
            )
            results.append(attribution_patch(model, clean_ids[None], corrupt_ids[None], metric, config))
        # Each position has its own edges, in microtome's order.
        position_count = task.clean_ids.shape[1]
        return lambda: torch.stack(
            [torch.tensor(list(result.edge_scores.values())).view(position_count, -1).sum(0) for result in results]
        ).mean(0)

    return score_edges


def load_auto_circuit():
    """Return the patchable model, which unembeds only the last position, and its modules with edge masks."""
    from auto_circuit.utils.graph_utils import patchable_model
    from transformer_lens import HookedTransformer
    from transformers import AutoModelForCausalLM

    source = {"hf_model": AutoModelForCausalLM.from_pretrained(MODEL_NAME), "device": str(DEVICE)}
    model = HookedTransformer.from_pretrained("gpt2", tokenizer=AutoTokenizer.from_pretrained(MODEL_NAME), **source)
    del source
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = model.cfg.use_hook_mlp_in = True
    model.eval().requires_grad_(False)
    model.unembed.register_forward_pre_hook(lambda _module, inputs: inputs[0][:, -1:])
    patchable = patchable_model(model, factorized=True, slice_output="last_seq", separate_qkv=True, device=DEVICE)
    wrappers = {wrapper.module_name: wrapper for wrapper in patchable.dest_wrappers}
    return patchable, [wrappers[format_receiver_hook(layer, role, "")] for layer, role, _ in list_receivers()]


def cache_auto_circuit_prefix(model, task):
    """Do what `tail_divergence` does in auto-circuit's loader, and return the clean and corrupt suffixes."""
    from transformer_lens.past_key_value_caching import HookedTransformerKeyValueCache

    cache = HookedTransformerKeyValueCache.init_cache(model.cfg, DEVICE, len(task.pairs))
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = False  # they are slow, and the prefix needs neither
    with torch.no_grad():
        model.wrapped_model(task.clean_ids[:, : task.prefix_length], past_kv_cache=cache, return_type=None)
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = True
    cache.freeze()
    model.kv_caches = {len(task.pairs): cache}
    return task.clean_ids[:, task.prefix_length :], task.corrupt_ids[:, task.prefix_length :]


def prepare_auto_circuit(task, method):
    from auto_circuit.utils.ablation_activations import src_ablations
    from auto_circuit.utils.graph_utils import patch_mode, train_mask_mode

    model, receivers = load_auto_circuit()
    fractions = GRADIENT_POINTS[method]
    # A receiver then adds its mask times the fixed difference of clean and corrupt outputs to its input.
    for wrapper in model.src_wrappers:
        wrapper.is_src = False

    def score_edges():
        clean_ids, corrupt_ids = cache_auto_circuit_prefix(model, task)
        clean_outputs = src_ablations(model, clean_ids)
        corrupt_outputs = src_ablations(model, corrupt_ids)
        model.cfg.use_attn_result = False
        with train_mask_mode(model), patch_mode(model, clean_outputs, curr_src_outs=corrupt_outputs):
            for fraction in fractions:
                for receiver in receivers:
                    receiver.patch_mask.data[..., 0] = fraction  # the edges from the embedding
                task.compute_logit_difference(model(corrupt_ids)).backward()
        return torch.cat([receiver.patch_mask.grad.flatten() for receiver in receivers]) / len(fractions)

    return score_edges


def prepare_builtin_auto_circuit(task, _method):
    from auto_circuit.data import PromptDataLoader, PromptDataset
    from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores

    model, receivers = load_auto_circuit()

    def score_edges():
        clean_ids, corrupt_ids = cache_auto_circuit_prefix(model, task)
        # It takes the gradient at its clean prompt, so the sides are swapped. Its loss is the negated metric.
        dataset = PromptDataset(corrupt_ids, clean_ids, *task.target_ids.split(1, dim=1))
        loader = PromptDataLoader(dataset, seq_len=None, diverge_idx=task.prefix_length, batch_size=len(dataset))
        scores = mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", mask_val=0.0)
        return -torch.cat([scores[receiver.module_name].flatten() for receiver in receivers])

    return score_edges


PEERS = {
    "TransformerLens": prepare_transformer_lens,
    "auto-circuit": prepare_auto_circuit,
    "TransformerLens-builtin": prepare_builtin_transformer_lens,
    "auto-circuit-builtin": prepare_builtin_auto_circuit,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of an environment with auto-circuit")
    parser.add_argument("--pairs", nargs="+", choices=("file", "generated"), default=("file", "generated"))
    parser.add_argument("--generated-count", type=int, default=32)
    parser.add_argument("--methods", nargs="+", choices=GRADIENT_POINTS, default=GRADIENT_POINTS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--tolerance", type=float, default=1e-3)
    arguments = parser.parse_args()
    interpreters = {name: arguments.python for name in PEERS if name.startswith("auto-circuit")}
    for source in arguments.pairs:
        task = load_task(source, arguments.generated_count)
        for method in arguments.methods:
            contenders = {"microtome": partial(prepare_microtome, task, method)}
            for name in arguments.peers:
                if method == "attribution" or not name.endswith("-builtin"):
                    contenders[name] = partial(PEERS[name], task, method)
            title = f"{len(task.pairs)} {source} pairs, {method}"
            compare_contenders(title, contenders, tolerance=arguments.tolerance, interpreters=interpreters)


if __name__ == "__main__":
    main()

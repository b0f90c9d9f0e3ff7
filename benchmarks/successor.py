"""The four methods of `successor` on a model of the GPT-2 family, compared with an implementation on nnsight.

python benchmarks/successor.py [--model NAME] [--cells COUNT]

The peer skips the layers below each ablation, ablates `--cells` heads in one batch, and computes no logits: the margin
is the final norm's output times one direction for each position. It fits one decomposition, and microtome fits six.

The compared answers are [layer, head] grids: the weight scores, then the ablation effect, its direct part and its
attribution estimate under each of the two means.
"""

import argparse
from functools import partial

import numpy as np
import torch
from harness import compare_contenders
from shared_inputs import load_shared_inputs
lazy from nnsight import NNsight
lazy from sklearn.decomposition import PCA, FastICA
lazy from transformers import AutoModel

lazy import microtome
lazy from microtome.data.ordinals import tokenize_ordinal_lists
lazy from microtome.data.prose import tokenize_prose
lazy from microtome.successor_heads.list_runs import build_list_runs

COMPONENT_COUNT = 16


def prepare_microtome(arguments):
    model = microtome.load(arguments.model, device="cpu")

    def compute_grids():
        result = microtome.successor(model, components=COMPONENT_COUNT, questions=False)
        grids = [result.scores.weights]
        for effects in result.effects.values():
            grids += [effects.ablation, effects.direct, effects.attribution]
        return np.stack(grids)

    return compute_grids


def build_peer_inputs(arguments):
    """Tokenize the lists and the prose as microtome does."""
    model = microtome.load(arguments.model, device="cpu")
    ordinals = tokenize_ordinal_lists(model)
    runs = build_list_runs(model, ordinals)
    prose = tokenize_prose(model)
    pairs = [[ordinals.tokens.index(item.token) for item in pair] for pair in ordinals.successor_pairs]
    return {
        "item_ids": torch.tensor(ordinals.tokens),
        "pair_indices": torch.tensor(pairs),  # [pair, 2]: an item and its successor, in `item_ids`
        "list_ids": runs.tokens.ids,
        "list_mask": runs.tokens.content_token_mask,
        "margin_ids": runs.margin.tokens,  # [row, position, term]
        "margin_weights": runs.margin.weights,
        "prose_rows": [torch.tensor([prose.get_row(row)]) for row in range(len(prose))],
    }


class NnsightStudy:
    def __init__(self, arguments, inputs):
        self.hf_model = AutoModel.from_pretrained(arguments.model, dtype=torch.float32).requires_grad_(False)
        self.model = NNsight(self.hf_model)
        self.inputs = inputs
        self.cell_count = arguments.cells
        self.head_count = self.hf_model.config.n_head
        # [layer, head, d_head, d_model]
        self.output_weights = [
            block.attn.c_proj.weight.unflatten(0, (self.head_count, -1)) for block in self.hf_model.h
        ]

    def compute_grids(self):
        inputs = self.inputs
        term_vectors = self.hf_model.wte.weight[inputs["margin_ids"]]
        directions = torch.einsum("rpt,rptd->rpd", inputs["margin_weights"], term_vectors) / len(term_vectors)

        def compute_margins(final):
            """Map [cell * row, position, d_model] to [cell]."""
            return final.reshape(-1, directions.numel()) @ directions.flatten()

        layer_inputs, z, last_output, final = self._record_run(inputs["list_ids"], requires_grad=True)
        baseline = compute_margins(final)
        gradients = self._split_heads(torch.autograd.grad(baseline, z))
        with torch.no_grad():
            z = self._split_heads(z)  # [layer, row, position, head, d_head]
            prose_z = [self._split_heads(self._record_run(row)[1])[:, 0, 1:] for row in inputs["prose_rows"]]
            grids = [self._score_weights()]
            for samples in (z[:, inputs["list_mask"]], torch.cat(prose_z, 1)):
                z_changes = (samples.mean(1)[:, None, None] - z) * inputs["list_mask"][..., None, None]
                ablated = []
                direct = []
                for layer, z_change in enumerate(z_changes):
                    for heads in torch.arange(self.head_count).split(self.cell_count):
                        ablated.append(
                            compute_margins(self._run_ablations(layer, heads, z_change, layer_inputs[layer]))
                        )
                    output_changes = torch.einsum("rphe,hed->hrpd", z_change, self.output_weights[layer])
                    direct.append(compute_margins(self.hf_model.ln_f(last_output + output_changes)))
                grids += [baseline - torch.cat(margins).view(len(z), -1) for margins in (ablated, direct)]
                grids.append(-(z_changes * gradients).sum((1, 2, 4)))
        return torch.stack(grids)

    def _split_heads(self, layer_tensors):
        return torch.stack(list(layer_tensors)).unflatten(-1, (self.head_count, -1))

    def _record_run(self, token_ids, *, requires_grad=False):
        """Return each layer's input, each layer's z, and the final norm's input and output."""
        layer_inputs = []
        z = []
        with self.model.trace(token_ids, use_cache=False):
            for block in self.model.h:
                layer_inputs.append(block.input)
                z.append(block.attn.c_proj.input.requires_grad_(requires_grad))
            last_output = self.model.ln_f.input.save()
            final = self.model.ln_f.output.save()
        return layer_inputs, z, last_output, final

    def _run_ablations(self, layer, heads, z_change, layer_input):
        """Return the final norm's output with each of `heads` ablated, [cell * row, position, d_model]."""
        is_ablated = heads[:, None] == torch.arange(self.head_count)  # [cell, head]
        changes = (z_change * is_ablated[:, None, None, :, None]).flatten(0, 1).flatten(2)
        batch_input = layer_input.repeat(len(heads), 1, 1)
        with self.model.trace(self.inputs["list_ids"].repeat(len(heads), 1), use_cache=False):
            for earlier_layer in range(layer):
                self.model.h[earlier_layer].skip(batch_input)
            projection = self.model.h[layer].attn.c_proj
            projection.input = projection.input + changes
            final = self.model.ln_f.output.save()
        return final  # noqa: RET504 (nnsight assigns it when the block exits)

    def _score_weights(self):
        """Return the fraction of items that each head's OV circuit maps to their successor."""
        hf_model = self.hf_model
        item_ids = self.inputs["item_ids"]
        start_ids = torch.full_like(item_ids, self.inputs["list_ids"][0, 0])
        with self.model.trace(torch.stack([start_ids, item_ids], 1), use_cache=False) as tracer:
            embeddings = self.model.h[1].input[:, 1].save()  # [item, d_model]
            tracer.stop()
        unembedding = hf_model.wte.weight[item_ids] * hf_model.ln_f.weight
        unembedding = unembedding - unembedding.mean(1, keepdim=True)
        layer_matrices = []
        for block, output_weight in zip(hf_model.h, self.output_weights, strict=True):
            values = block.ln_1(embeddings) @ block.attn.c_attn.weight.chunk(3, 1)[2]
            values = values.unflatten(1, (self.head_count, -1)).transpose(0, 1)  # [head, item, d_head]
            layer_matrices.append(values @ (output_weight @ unembedding.T))
        matrices = torch.stack(layer_matrices)  # [layer, head, item, item]
        # The decomposition is timed, but not compared.
        coordinates = PCA(COMPONENT_COUNT, random_state=0).fit_transform(matrices.flatten(2).flatten(0, 1).numpy())
        FastICA(random_state=0).fit_transform(coordinates)
        item_indices, successor_indices = self.inputs["pair_indices"].T
        return (matrices.argmax(-1)[..., item_indices] == successor_indices).float().mean(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cells", type=int, default=4)
    parser.add_argument("--tolerance", type=float, default=1e-3)
    arguments = parser.parse_args()
    inputs = load_shared_inputs(partial(build_peer_inputs, arguments))
    contenders = {
        "microtome": partial(prepare_microtome, arguments),
        "nnsight": lambda: NnsightStudy(arguments, inputs).compute_grids,
    }
    compare_contenders(f"successor, {arguments.model}", contenders, tolerance=arguments.tolerance)


if __name__ == "__main__":
    main()

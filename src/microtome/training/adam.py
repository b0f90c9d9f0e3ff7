"""The Adam optimizer, with state that exists before the first step."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor


class Adam:
    """Fused Adam over named weights.

    PyTorch creates an optimizer's state in its first step. Here it is allocated at construction, so that a checkpoint
    can be loaded into it in place. `rate_multipliers` scales the learning rate of the weights that it names.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        betas: tuple[float, float],
        rate_multipliers: Mapping[str, float] = frozendict(),
    ) -> None:
        self.weights = weights
        weights_by_multiplier = defaultdict(list)
        for name, weight in weights.items():
            weights_by_multiplier[rate_multipliers.get(name, 1)].append(weight.requires_grad_())
        groups = [{"params": group, "multiplier": multiplier} for multiplier, group in weights_by_multiplier.items()]
        self._optimizer = torch.optim.Adam(groups, betas=betas, eps=1e-12, fused=True)
        for weight in weights.values():
            self._optimizer.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def apply_gradients(self, learning_rate: float) -> None:
        """Update the weights from their gradients, then clear the gradients."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["multiplier"]
        self._optimizer.step()
        self._optimizer.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        """Return each weight and its optimizer state, not copied, under the names that a checkpoint stores."""
        state = {}
        for weight_name, weight in self.weights.items():
            state[f"{weight_name}.value"] = weight.detach()
            for state_name, tensor in self._optimizer.state[weight].items():
                state[f"{weight_name}.{state_name}"] = tensor.detach()
        return state

"""The view of patching between the two prompts, whose grid streams one layer at a time."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any, Literal, get_args

from microtome.causal.effect_grid import Axis
from microtome.causal.patching.result import PatchResult
from microtome.core.arrays import Array
from microtome.core.registry import PATCH_SITE_NAMES
from microtome.workbench.context import MICROTOME, WorkbenchContext
from microtome.workbench.expressions import Access, Call, Variable, build_call
from microtome.workbench.program import Program, Variant
from microtome.workbench.state import RequestModel
from microtome.workbench.views.base import Event, View

# The grids of at most two axes.
_GridKind = Literal["head", "mlp", "expert", "mixer", "resid", "mlp-position", "attention-position"]


class PatchOptions(RequestModel):
    """The arguments of `patch`. `by` defaults to the first kind of grid that the model has."""

    by: _GridKind | None = None
    direction: Literal["denoise", "noise"] = "denoise"


class PatchView(View[PatchOptions, PatchResult]):
    """`patch`, with the prompt as the clean run and the second prompt as the corrupt one."""

    name = "patch"
    title = "Patching"
    variable_name = "patching"
    analysis_kind = "patch"
    is_slow = True
    options_class = PatchOptions

    def list_option_choices(self, context: WorkbenchContext) -> dict[str, list[str]]:
        """Return the kinds of grid whose site the model has."""
        return {"by": [by for by in get_args(_GridKind) if context.model.filter_sites(PATCH_SITE_NAMES[by])]}

    def build_analysis_call(self, program: Program, options: PatchOptions, variant: Variant) -> Call:
        """Call `patch` on one pair."""
        pair = {
            "clean": program.prompt,
            "corrupt": program.second_prompt,
            "answer_ids": program.answer,
            "wrong_ids": program.contrast_answer,
        }
        by = options.by or self.list_option_choices(program.context)["by"][0]
        model = program.get_model(variant)
        return build_call(MICROTOME, "patch", model, [pair], by=by, direction=options.direction, verbatim=True)

    def compute_output(
        self, program: Program, variable: Variable, options: PatchOptions
    ) -> Generator[Event, None, PatchResult]:
        """Pass the call's arguments to `patch_stream`, which gives the same result."""
        if (result := program.get_value(variable)) is not None:
            return result
        call: Call = variable.definition
        for update in program.evaluate_expression(replace(call, function=Access(MICROTOME, ("patch_stream",)))):
            yield _serialize_grid(update.axes, update.effect, call.keywords["by"], update.layer)
        program.set_value(variable, update.result)
        return update.result

    def build_data(self, program: Program, output: PatchResult, options: PatchOptions) -> dict[str, Any]:
        """Return the whole grid."""
        return _serialize_grid(output.axes, output.effect, output.by, layer=len(output.effect) - 1)


def _serialize_grid(axes: list[Axis], effect: Array, by: str, layer: int) -> Event:
    row_axis, *other_axes = axes
    column_axis = other_axes[0] if other_axes else Axis("Component", [by])
    effects = effect.reshape(len(effect), -1)  # [layer, column]
    return {
        "layer": layer,
        "by": by,
        "rows": row_axis.labels,
        "columns": column_axis.labels,
        "column_name": column_axis.name,
        "effects": effects,
    }

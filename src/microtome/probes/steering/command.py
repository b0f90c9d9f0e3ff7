"""The command `steer`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from microtome.command_support.options import PromptOptions, parse_numbers
lazy from microtome.probes.loading import load_probe
lazy from microtome.probes.steering.analysis import steer_with_probe
lazy from microtome.probes.steering.result import ProbeSteeringResult


def run_command(
    probe_directory: Path,
    prompt: str,
    /,
    *,
    class_name: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    strengths: Annotated[str, Parameter(allow_leading_hyphen=True)] = "-1,0.5,1,2",
    sample_count: int = 8,
    max_tokens: int = 32,
    temperature: float = 0.7,
    model: str | None = None,
    options: PromptOptions = PromptOptions(),
) -> None:
    """Generate text with a probe's direction added, and with random directions as a control.

    Parameters
    ----------
    probe_directory
        The output directory of `microtome probe`.
    prompt
        The text to continue. For a chat model's reply, add --chat.
    class_name
        The class to steer toward. With two classes, the default is the second.
    strengths
        The lengths of the added vector, in units of the class separation. A negative one steers away from the class.
    sample_count
        The number of replies at each strength, and of random directions.
    max_tokens
        The maximum number of tokens in a reply.
    temperature
        The sampling temperature. 0 is greedy decoding, which allows no significance test.
    model
        The hub name or directory of the probe's model, if it has moved.
    """

    def compute_result() -> ProbeSteeringResult:
        parsed_strengths = parse_numbers("--strengths", strengths)
        probe = load_probe(probe_directory)
        probe.get_class_index(class_name)  # rejects an unknown class before the model loads
        loaded_model = options.load_recorded_model(probe.fingerprint, model, f"The probe {probe_directory}")
        return steer_with_probe(
            loaded_model,
            probe,
            options.format_prompt(loaded_model, prompt),
            class_name=class_name,
            strengths=parsed_strengths,
            sample_count=sample_count,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=options.seed,
        )

    options.run_and_save_result("steer", compute_result)

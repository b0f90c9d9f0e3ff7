"""An analysis of heads whose arrays cannot fit in memory is refused with an estimate."""

import pytest
import tiny

import microtome
from microtome.model import devices

PROMPT = "one two three one two"


@pytest.mark.parametrize(
    ("run_analysis", "expected_subject"),
    [
        (lambda model: microtome.attention(model, PROMPT), "Recording this attention"),
        (lambda model: microtome.explain_attention(model, PROMPT, "1.0"), r"Explaining attention over \d tokens"),
        (microtome.successor, r"Decomposing \d+ heads' matrices over \d+ items"),
    ],
)
def test_an_analysis_is_refused_without_enough_memory(monkeypatch, run_analysis, expected_subject):
    model = tiny.get_model("gpt2")
    monkeypatch.setattr(devices, "get_free_memory", lambda _device: 100)
    with pytest.raises(microtome.InputError, match=f"{expected_subject} needs .*B"):
        run_analysis(model)

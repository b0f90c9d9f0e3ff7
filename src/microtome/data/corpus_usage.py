"""The amount of a corpus that a training run used. Results contain it, so this module must not import PyTorch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CorpusUsage:
    """The number of tokens that a training run consumed from one source, and the number that it had.

    Attributes
    ----------
    source
        The source's path or name.
    tokens
        The number of tokens that the model ran on for training, counting repeated passes over the source.
    available
        The number of training tokens read from the source. Reading stops once there are enough, so the source may
        contain more.
    reuse
        The number of training steps that used each of those tokens' activations.
    """

    source: str
    tokens: int
    available: int
    reuse: int = 1

    @property
    def passes(self) -> float:
        """The number of epochs over the available tokens. Above 1, tokens were repeated."""
        return self.tokens / self.available

    def describe_usage(self) -> str:
        """Return a sentence that states the token count and how often tokens were repeated."""
        if self.passes <= 1:
            repetition = "none twice" if self.reuse == 1 else f"each in {self.reuse} steps"
            return f"It was trained on {self.tokens:,} tokens of {self.source}, {repetition}."
        repetition = "" if self.reuse == 1 else f" Each pass uses a token in {self.reuse} steps."
        return (
            f"There are only {self.available:,} training tokens in {self.source}, so {self.tokens:,} tokens take "
            f"{self.passes:.1f} passes.{repetition}"
        )

"""The methods of `Model` that generate tokens."""

from collections.abc import Iterator, Sequence

from microtome.model.edits import Edits, convert_to_edit_list
from microtome.model.generation import Generation, SamplingConfig
from microtome.model.generation_stream import GeneratedToken, iterate_generated_tokens
from microtome.model.generation_trace import GenerationTrace, record_generation
from microtome.model.interface.tokenization import TokenizationMixin
from microtome.model.prompts import Prompts
from microtome.model.sites import Sites
from microtome.model.torch_state import isolate_torch_state


class GenerationMixin(TokenizationMixin):
    """Replies as text, as a trace, and as a stream of tokens."""

    def generate(
        self,
        prompts: Prompts,
        edits: Edits = (),
        *,
        max_tokens: int = 20,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
        share_draws: bool = False,
    ) -> list[str]:
        """Continue each prompt until an end token or `max_tokens`.

        Parameters
        ----------
        prompts
            The prompts, one per row, in any form that `tokenize` accepts.
        edits
            One edit or a list of edits. They apply to the new tokens too, unless their positions exclude those:
            `"prompt"` selects only the prompt, and `"completion"` only the new tokens.
        max_tokens
            The maximum number of new tokens per row.
        temperature
            The sampling temperature. Zero selects the most probable token.
        seed
            Rows are independent samples, each determined by `seed`, its prompt and the earlier copies of that prompt.
            A list gives each row its own seed.
        share_draws
            Whether rows with equal seeds use the same random numbers, and so differ only by their prompts and edits.

        Returns
        -------
        list of str
            The new text of each row. `generate_trace` also returns its token ids and their log probabilities.

        Raises
        ------
        InputError
            If an argument is out of range, if an edit does not fit the model, or if a prompt and `max_tokens` exceed
            `context_length`.

        Examples
        --------
        >>> texts = model.generate("The cat sat", Edit.zero("mlp_out.1"), max_tokens=5)
        """
        return self.generate_trace(
            prompts, edits, max_tokens=max_tokens, temperature=temperature, seed=seed, share_draws=share_draws
        ).texts

    @isolate_torch_state()
    def generate_trace(
        self,
        prompts: Prompts,
        edits: Edits = (),
        *,
        record: Sites = (),
        max_tokens: int = 20,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
        share_draws: bool = False,
    ) -> GenerationTrace:
        """Continue each prompt, and return the replies' token ids, log probabilities and activations.

        Parameters
        ----------
        prompts, edits
            As in `generate`.
        record
            The sites to record, after their edits, at every token of the prompts and the replies. A name without a
            layer stands for that site in every layer.
        max_tokens, temperature, seed, share_draws
            As in `generate`, which samples the same tokens.

        Returns
        -------
        GenerationTrace
            Each row's `token_ids`, `texts`, `log_probs` and `finish_reasons`; the recordings by site; and `tokens`,
            the prompts followed by their replies. It has no autograd graph: for gradients, pass `tokens` to `run`.

        Raises
        ------
        InputError
            If `generate` would, if a site does not fit the model, or if the recordings of `max_tokens` new tokens do
            not fit in memory.

        Examples
        --------
        >>> ablation = Edit.zero("mlp_out.1", positions="completion")
        >>> trace = model.generate_trace(["The cat sat", "A dog"], ablation, record="pattern.0", max_tokens=5)
        >>> patterns = trace["pattern.0"]  # [row, query, head, key]
        >>> unedited_logits = model.run(trace.tokens).logits
        """
        config = SamplingConfig(max_tokens, temperature, seed, share_draws, self._end_token_ids)
        return record_generation(self._create_generation(prompts, edits, record, config), self.tokenizer)

    @isolate_torch_state()
    def generate_stream(
        self,
        prompts: Prompts,
        edits: Edits = (),
        *,
        record: Sites = (),
        max_tokens: int = 20,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
        share_draws: bool = False,
    ) -> Iterator[GeneratedToken]:
        """Continue each prompt, and yield each token as soon as it is sampled. Leaving the loop stops the generation.

        Parameters
        ----------
        prompts, edits
            As in `generate`.
        record
            The sites whose activations each token carries, from the position that predicted it.
        max_tokens, temperature, seed, share_draws
            As in `generate`, which samples the same tokens.

        Returns
        -------
        iterator of GeneratedToken
            The tokens of each row in order, including any end token. Those of different rows are interleaved.

        Raises
        ------
        InputError
            If `generate` would, or if a site does not fit the model. The arguments are validated by this call, before
            the iteration starts.

        Examples
        --------
        >>> for token in model.generate_stream("The cat sat", max_tokens=5):
        ...     print(token.text, end="", flush=True)
        """
        config = SamplingConfig(max_tokens, temperature, seed, share_draws, self._end_token_ids)
        return iterate_generated_tokens(self._create_generation(prompts, edits, record, config), self.tokenizer)

    def _create_generation(self, prompts: Prompts, edits: Edits, record: Sites, config: SamplingConfig) -> Generation:
        network = self.network
        sites = network.find_sites(record)
        return Generation(network, self.tokenize(prompts), convert_to_edit_list(edits), sites, config)

"""The properties of a model that determine its input layout."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Traits:
    """The layout of a model's input and output."""

    context: int
    mask_id: int | None
    """None for a left-to-right model, and for one whose noise is random tokens."""
    shifted: bool = False
    """Whether row i - 1 predicts token i."""
    block_size: int = 0
    """0 unless the model denoises block by block."""
    lead: tuple[int, ...] = ()
    tail: tuple[int, ...] = ()
    """`lead` and `tail` are the special tokens before and after a text."""
    start_id: int | None = None
    """Prepended when a shifted model with no `lead` must predict a first token."""
    is_clean_copy_causal: bool = False
    """Whether a block model's clean tokens attend left to right, instead of to their whole block."""
    block_padding_id: int | None = None
    """The token that completes the last block, for a block model that requires complete blocks."""
    fingerprint_context: int | None = None
    """The larger `context` that an earlier release used. It stays in the fingerprint, so stored runs remain valid."""
    random_token_count: int = 0
    """If positive, the noise is not a mask: a hidden token is replaced by a uniformly random id below this count."""
    canvas_length: int = 0
    """If positive, an unshifted decoder denoises this many tokens at a time, given a causal encoder's clean prefix."""
    fill_id: int | None = None
    """Fills the last canvas of a turn."""
    has_causal_mode: bool = False
    """Whether a diffusion model also predicts next tokens. An audit then tests it under `to_causal()` too."""
    alternative_block_size: int | None = None
    """Another block size, or 0 for full attention, that training may have used. An audit tests the model under both."""

    def __post_init__(self) -> None:
        if self.canvas_length and (self.fill_id is None or self.shifted or self.block_size or self.causal):
            raise ValueError(
                f"canvas_length={self.canvas_length} requires a fill_id, either a mask_id or a random_token_count, "
                "shifted=False and block_size=0."
            )

    def to_fingerprint_fields(self) -> dict[str, object]:
        """Stored fingerprints depend on these keys. Include a new field only where it differs from its default."""
        fields: dict[str, object] = {
            "context": self.fingerprint_context or self.context,
            "mask_id": self.mask_id,
            "shifted": self.shifted,
            "block_size": self.block_size,
            "lead": self.lead,
            "tail": self.tail,
            "start_id": self.start_id,
        }
        if self.is_clean_copy_causal:
            fields["is_clean_copy_causal"] = True
        if self.block_padding_id is not None:
            fields["block_padding_id"] = self.block_padding_id
        if self.random_token_count:
            fields["random_token_count"] = self.random_token_count
        if self.canvas_length:
            fields |= {"canvas_length": self.canvas_length, "fill_id": self.fill_id}
        return fields

    def to_alternative_attention(self) -> Traits:
        """Return the traits with `block_size` and `alternative_block_size` exchanged."""
        if self.alternative_block_size is None:
            return self
        return replace(self, block_size=self.alternative_block_size, alternative_block_size=self.block_size)

    def to_causal(self) -> Traits:
        """Return the traits of the same network when it runs left to right."""
        return Traits(
            self.context,
            None,
            shifted=True,
            lead=self.lead,
            start_id=self.start_id,
            has_causal_mode=self.has_causal_mode,
        )

    @property
    def causal(self) -> bool:
        return self.mask_id is None and not self.random_token_count

    @property
    def needs_start(self) -> bool:
        return self.shifted and not self.lead

    @property
    def max_text_length(self) -> int:
        """The number of a text's tokens that always fit in one forward pass."""
        return self.context - len(self.lead) - len(self.tail) - self.needs_start


@dataclass(frozen=True)
class Hints:
    """The user's settings for a checkpoint. None means unspecified."""

    mask_token_id: int | None = None
    shift_logits: bool | None = None
    block_size: int | None = None
    trust_remote_code: bool = False
    names: tuple[str, ...] = ()
    """The names of this model and of the run's other models."""

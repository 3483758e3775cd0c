"""The objectives of hub encoders: guess masked tokens (Devlin et al., 2019), or the next ones."""

from abc import abstractmethod
from collections.abc import Mapping
from math import ceil

import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.errors import BranchFitError
from branchfit.nn.encoders.hub import HubEncoder, empty_language_model
from branchfit.nn.losses.decoder import IGNORED
from branchfit.nn.losses.topic import Continuation
from branchfit.nn.lstm import State
from branchfit.training.language.objectives import Guesses, Objective, WindowLoss

_MASKED_SHARE = 0.15


class HubObjective(Objective):
    """Each window stands alone between the model's markers, so no state is carried."""

    encoder: HubEncoder
    directions = ("forward",)

    def __init__(self, encoder: HubEncoder, decoder: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.encoder, self.longest_window = encoder, encoder.windowing.room
        self.vocab_size = encoder.vocab_size
        model = empty_language_model(encoder.spec).eval()
        setattr(model, model.base_model_prefix, encoder.model)
        model.tie_weights()
        in_encoder = set(encoder.parameters())
        self._own = {name: weight for name, weight in model.named_parameters() if weight not in in_encoder}
        if self._own.keys() != decoder.keys():
            raise BranchFitError("the saved LM head does not fit this transformers: fine-tune from the hub's model")
        for name, weight in self._own.items():
            weight.data = decoder[name].float().clone()
        self.head = nn.ParameterList(self._own.values())
        # In a tuple, or a checkpoint would hold the encoder and the tied weights twice.
        self._model = (model,)

    def layer_groups(self) -> list[list[nn.Parameter]]:
        groups = self.encoder.layer_groups()
        return [*groups, list(self.head)] if self._own else groups

    def initial_state(self, streams: int) -> State:
        return []

    def decoder_weights(self) -> dict[str, Tensor]:
        return dict(self._own)

    def forward(
        self, inputs: Tensor, targets: Tensor, state: State, continuation: Continuation | None = None
    ) -> WindowLoss:
        logits, wanted = self._guess(inputs[0], targets[0])
        summed = functional.cross_entropy(logits.float(), wanted, reduction="sum")
        return WindowLoss(summed, (wanted != IGNORED).sum(), summed.new_zeros(()), state)

    def guess(self, inputs: Tensor, targets: Tensor, state: State) -> tuple[Guesses, State]:
        logits, wanted = self._guess(inputs[0], targets[0])
        return [(logits.float(), wanted)], state

    @abstractmethod
    def _guess(self, tokens: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [guesses, vocabulary], and the right answers."""

    def _logits(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        """At the chosen tokens of [streams, window]. The output layer, the costliest, runs on no others."""
        (model,), spec = self._model, self.encoder.spec
        opening, closing = (tokens.new_tensor(ids).expand(len(tokens), -1) for ids in (spec.opening, spec.closing))
        ids = torch.cat([opening, tokens, closing], 1)
        chosen = functional.pad(chosen, (len(spec.opening), len(spec.closing)))
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, states: states[0][chosen][None]):
            logits: Tensor = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        # A few heads multiply by the output layer's matrix without calling it.
        return logits[chosen] if logits.shape[:2] == chosen.shape else logits[0]


class Causal(HubObjective):
    def _guess(self, tokens: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        scored = following != IGNORED
        return self._logits(tokens, scored), following[scored]


class Masked(HubObjective):
    def _guess(self, tokens: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.encoder.spec
        assert spec.mask is not None
        order, fate, stand_in = self._draws(tokens)
        markers = torch.isin(tokens, tokens.new_tensor([*spec.opening, *spec.closing]))
        places = (order + markers).topk(ceil(_MASKED_SHARE * tokens.shape[1]), largest=False).indices
        chosen = torch.zeros_like(markers).scatter_(1, places, True) & ~markers & (following != IGNORED)
        # Of the chosen, 80% are masked, 10% become a random token and 10% stay.
        random_tokens = (stand_in * self.encoder.vocab_size).long().clamp(max=self.encoder.vocab_size - 1)
        shown = torch.where(fate < 0.8, spec.mask, torch.where(fate < 0.9, random_tokens, tokens))
        return self._logits(torch.where(chosen, shown, tokens), chosen), tokens[chosen]

    def _draws(self, tokens: Tensor) -> Tensor:
        """Uniform [3, streams, window]. For validation they follow from the text, so that its scores compare."""
        if self.training:
            return torch.rand(3, *tokens.shape, device=tokens.device)
        generators = (torch.Generator().manual_seed(seed) for seed in tokens.sum(1).tolist())
        return torch.stack([torch.rand(3, tokens.shape[1], generator=g) for g in generators], 1).to(tokens.device)

"""A list of models, each tried when the one before it fails."""

import logging

from sekisho.errors import DefinitionError
from sekisho.models.base import Model, OnDelta, Request
from sekisho.models.billing import after_failure
from sekisho.models.errors import ContentFilterError, ContextLengthError, ModelError
from sekisho.models.names import resolve
from sekisho.transcript import Delta, File, Reply, Usage

log = logging.getLogger("sekisho.models")


class Fallback(Model):
    """Asks each model in turn until one replies. Budgets and views assume the highest price and smallest window.

    A content filter's refusal is final, and so is a failure after part of a reply has streamed.
    """

    def __init__(self, *models: str | Model) -> None:
        if not models:
            raise DefinitionError("A fallback list needs at least one model.")
        self._models = [resolve(model) for model in models]
        self.name = self._models[0].name
        self._one_tokenizer = len(models) == 1 and self._models[0]._one_tokenizer

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self._models))})"

    @property
    def context_window(self) -> int | None:
        return min(filter(None, (model.context_window for model in self._models)), default=None)

    @property
    def max_output_tokens(self) -> int:
        return min(model.max_output_tokens for model in self._models)

    @property
    def max_output_ceiling(self) -> int:
        return min(model.max_output_ceiling for model in self._models)

    def file_tokens(self, file: File) -> int | None:
        return max((most for model in self._models if (most := model.file_tokens(file)) is not None), default=None)

    def price(self, usage: Usage) -> float | None:
        prices = [model.price(usage) for model in self._models]
        return None if None in prices else max(price or 0.0 for price in prices)

    async def respond(self, request: Request, on_delta: OnDelta | None = None) -> Reply:
        errors: list[ModelError] = []
        has_streamed = False

        def relay(delta: Delta) -> None:
            nonlocal has_streamed
            has_streamed = True
            if on_delta is not None:
                on_delta(delta)

        for model in self._models:
            if errors:
                request = await after_failure(request, errors[-1])
            try:
                return await model.respond(request, relay if on_delta else None)
            except ModelError as error:
                if has_streamed or isinstance(error, ContentFilterError):
                    raise
                log.info("A model of a fallback list failed. %s", error)
                errors.append(error)
        # A request that was too long is the one failure that the caller can fix.
        raised = next((error for error in errors if isinstance(error, ContextLengthError)), errors[-1])
        raised.args = ("Every model failed." + "".join(f"\n- {error}" for error in errors),)
        raised.possibly_billed = errors[-1].possibly_billed  # The earlier attempts have been paid for.
        raise raised

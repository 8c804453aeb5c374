"""One share: a stock vLLM scheduler that believes it has a smaller engine."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from vllm.v1.request import RequestStatus

from partywall.controls.shares.core.credit import Grant, Want, Wants
from partywall.controls.shares.core.step_cost import Work, work_of
from partywall.vllm import internals


class StockShare:
    """Implements the dispatcher's `Queue`. It starts with the blocks that are free in `stock`."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self._pool = stock.kv_cache_manager.block_pool
        self._context, self._drafts = stock.max_model_len, stock.num_spec_tokens
        self._least_chunk = internals.least_chunk(stock)
        self.blocks: int = self._pool.get_num_free_blocks()
        self.largest, self.most_tokens, self._least = 0, 0, 1
        is_asynchronous = stock.vllm_config.scheduler_config.async_scheduling
        self._drafts_for_grammars = internals.KEEPS_DRAFTS_BY_REQUEST or not is_asynchronous
        self._encoder_budget = stock.max_num_encoder_input_tokens
        self.output: Any = None
        """This is the share's part of the step that is being scheduled."""

    @property
    def speculates(self) -> bool:
        return bool(self.stock.num_spec_tokens)

    @property
    def blocks_in_use(self) -> int:
        return int(self.blocks - self._pool.get_num_free_blocks())

    def set_limits(self, sequences: int, tokens: int, speculates: bool) -> None:
        stock = self.stock
        while len(stock.running) > sequences or any(each.num_computed_tokens >= tokens for each in stock.running):
            self._preempt_newest()
        stock.max_model_len = min(self._context, tokens)
        # The model's context counts as one more, since vLLM itself decides on a prompt of just that length.
        self.largest = min(self._context + 1, tokens)
        stock.num_spec_tokens = self._drafts if speculates else 0
        self._least = max(self._least_chunk, 1 + stock.num_spec_tokens)
        stock.kv_cache_manager.watermark_blocks = int(stock.vllm_config.scheduler_config.watermark * self.blocks)
        for request in () if speculates else stock.running:
            request.spec_token_ids = []

    def take_blocks(self, blocks: list[Any]) -> None:
        internals.adopt_blocks(self._pool, blocks)
        self.blocks += len(blocks)

    def give_blocks(self, count: int) -> list[Any]:
        """Give up blocks at once, since waiting for requests to end would show their length to the next owner."""
        while self._pool.get_num_free_blocks() < count:
            self._preempt_newest()
        self.blocks -= count
        return list(self._pool.get_new_blocks(count))

    def empty_cache(self) -> None:
        self.take_blocks(self.give_blocks(self.blocks))

    def is_ready(self, request: Any) -> bool:
        return not request.structured_output_request or bool(request.structured_output_request.is_grammar_ready)

    def size(self, request: Any) -> int:
        """A model that reads each image in one chunk could never read one that is longer than a pass."""
        lengths = (image.mm_position.length + self._least for image in request.mm_features)
        is_stuck = self.stock.scheduler_config.disable_chunked_mm_input and max(lengths, default=0) > self.most_tokens
        return self.largest if is_stuck else int(request.num_tokens)

    def add(self, request: Any) -> None:
        self.stock.add_request(request)

    def remove(self, request: Any) -> None:
        if request.request_id not in self.stock.requests:
            self.stock.add_request(request)  # vLLM then does its own bookkeeping for the ended request.
        self.stock.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def withdraw(self, request: Any) -> None:
        internals.withdraw(self.stock, request)

    def look_up(self, request: Any) -> int:
        return int(self.stock.kv_cache_manager.get_computed_blocks(request)[1])

    def wants(self) -> Wants:
        self._drop_unknown_drafts()
        images, least = list(self._images_ahead()), self._least
        if self.stock.scheduler_config.disable_chunked_mm_input:
            least = max([least, *(image.mm_position.length + least for image, _ in images)])
        has_image = any(image.identifier not in self.stock.encoder_cache_manager.cached for image, _ in images)
        return Wants(self._wanted(), least, 1 + self.stock.num_spec_tokens, has_image)

    def _images_ahead(self) -> Iterator[tuple[Any, int]]:
        """Yield the images that the share's requests have yet to finish, with their sizes in the encoder's budget."""
        for request in chain(self.stock.running, internals.waiting_in(self.stock)) if self._encoder_budget else ():
            for number, image in enumerate(request.mm_features):
                if image.mm_position.offset + image.mm_position.length > request.num_computed_tokens:
                    yield image, request.get_num_encoder_embeds(number)

    def _wanted(self) -> Iterator[Want]:
        stock = self.stock
        for request in stock.running:
            done = request.num_computed_tokens
            yield max(1, request.num_tokens_with_spec + request.num_output_placeholders - done), done, 1
        # How much of a waiting prompt is cached is not known yet, so it is priced as if at its end.
        for request in internals.waiting_in(stock):
            yield max(self._least, request.num_tokens), request.num_tokens, 1

    def schedule(self, grant: Grant) -> Work:
        stock = self.stock
        stock.max_num_scheduled_tokens, stock.max_num_active_reqs, images = grant
        largest = max((size for _, size in self._images_ahead()), default=0)
        stock.max_num_encoder_input_tokens = min(self._encoder_budget, images * largest)
        self._drop_unknown_drafts()
        self.output = stock.schedule()
        requests, scheduled = stock.requests, self.output.num_scheduled_tokens
        rows = ((new, requests[name].num_computed_tokens - new) for name, new in scheduled.items())
        encoded = sum(map(len, self.output.scheduled_encoder_inputs.values()))
        return work_of(rows, 1 + stock.num_spec_tokens)._replace(images=min(images, encoded))

    def _drop_unknown_drafts(self) -> None:
        """A grammar must see a request's drafts. Whether it could must not follow whose pass ran last."""
        if self.speculates and not self._drafts_for_grammars:
            for request in self.stock.running:
                if request.structured_output_request:
                    request.spec_token_ids = []

    def _preempt_newest(self) -> None:
        internals.preempt(self.stock, self.stock.running[-1])

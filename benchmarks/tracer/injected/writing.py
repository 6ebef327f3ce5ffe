"""Reported mistakes in what reaches the cache."""

from benchmarks.tracer.injected.base import Fault, Step, context_tokens, positions


class PaddingRowsOverwrite(Fault):
    """A decode batch of over 32 is padded to a multiple of 32, and the padding's zeros land on real rows."""

    report = "https://github.com/tenstorrent/tt-metal/issues/52671"
    TILE_ROWS = 32

    def after_write(self, step: Step) -> None:
        width = len(step.spans)
        if not step.chunks and width > self.TILE_ROWS and width % self.TILE_ROWS:
            self.fire()
            step.store(slice(width % self.TILE_ROWS, self.TILE_ROWS), 0)


class ShortChunkLastWriterWins(Fault):
    """The tokens of a chunk under 16 each rewrite their whole page, so only a page's last one stays."""

    report = "https://github.com/mudler/vllm.cpp/issues/2669"

    def after_write(self, step: Step) -> None:
        for span in step.chunks:
            if span.query_tokens < 16:
                self.fire()
                pages = positions(span) // step.block_tokens
                step.unwrite(span.query_start + (pages[:-1] == pages[1:]).nonzero()[:, 0])


class OneTokenChunkNotStored(Fault):
    """A prompt's last chunk of one token, among decodes alone, replays the decode graph and is never stored.

    The report is of a recurrent state. Here it is the token's key and value.
    """

    report = "https://github.com/vllm-project/vllm-ascend/pull/12255"

    def after_write(self, step: Step) -> None:
        if step.chunks:
            return
        for span, in_prompt in zip(step.spans, step.in_prompt, strict=True):
            if in_prompt and context_tokens(span):
                self.fire()
                step.unwrite([span.query_start])


class ReplayTakenForDecode(Fault):
    """After a preemption, a chunk that starts past the prompt counts as a decode: one of its tokens is stored."""

    report = "https://github.com/tenstorrent/vllm-tt-plugin/issues/52"

    def after_write(self, step: Step) -> None:
        for span, in_prompt in zip(step.spans, step.in_prompt, strict=True):
            if span.query_tokens > 1 and not in_prompt:
                self.fire()
                step.unwrite(slice(span.query_start + 1, span.query_start + span.query_tokens))

"""The three faults on which the tracer's design was first tried."""

from dataclasses import replace

import torch

from benchmarks.tracer.injected.base import Fault, Step, rows_of


class ColumnWrap(Fault):
    """The block table's columns wrap past 1,536 tokens."""

    report = "https://github.com/ovg-project/kvcached/issues/201"
    TOKENS = 1536

    def after_read(self, step: Step) -> None:
        for span in step.spans:
            if span.kv_tokens > self.TOKENS:
                self.fire()
                columns = torch.arange(len(span.pages)) % (self.TOKENS // step.block_tokens)
                step.attend(replace(span, pages=span.pages[columns]))


class FourthBlockForFifth(Fault):
    """One KV head of one layer reads its fourth block in place of its fifth."""

    def after_read(self, step: Step) -> None:
        fifth = 4 * step.block_tokens
        for span in step.spans:
            if step.layer == 2 and span.kv_tokens > fifth:
                self.fire()
                kv = step.gather(span)
                tokens = min(step.block_tokens, span.kv_tokens - fifth)
                fourth = fifth - step.block_tokens
                kv[-1, fifth : fifth + tokens] = kv[-1, fourth : fourth + tokens]
                step.attend(span, kv)


class DecodeValueScale(Fault):
    """In decode, one layer's V is scaled by 1.125."""

    def after_read(self, step: Step) -> None:
        if step.layer == 1:
            for span in step.decodes:
                self.fire()
                step.output[rows_of(span)] *= 1.125

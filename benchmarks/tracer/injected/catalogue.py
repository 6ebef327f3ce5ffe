"""The faults by group, and the overrides that put one into a cell."""

from pathlib import Path

from benchmarks.tracer.injected import named, reading, scheduling, writing
from benchmarks.tracer.injected.base import Fault

CHECKOUT = Path(__file__).parents[3]

NAMED: tuple[type[Fault], ...] = (named.ColumnWrap, named.FourthBlockForFifth, named.DecodeValueScale)

# Written without sight of the tracer's workload. None is changed or dropped for its result.
FURTHER: tuple[type[Fault], ...] = (
    reading.MergeInBaseTwo,
    reading.HalfPrecisionAccumulator,
    reading.HeadTileCrossesGroups,
    reading.GraphKeepsSplitCount,
    reading.DecodeWindowOneShort,
    reading.ChunkOverrunsRing,
    reading.LaterChunkSeesAhead,
    reading.MaskEndsAt512,
    reading.CascadeSumsTransposed,
    reading.HitReadBeforeItIsWritten,
    writing.PaddingRowsOverwrite,
    writing.ShortChunkLastWriterWins,
    writing.OneTokenChunkNotStored,
    writing.ReplayTakenForDecode,
    scheduling.LastSampledTokenCached,
    scheduling.HashOutlivesEviction,
    scheduling.InterruptedPrefillStaysListed,
    scheduling.HashIgnoresPrefix,
    scheduling.NewBlockNeverSent,
)


def overrides_of(fault: type[Fault]) -> list[str]:
    backend = f"benchmarks.tracer.injected.backends.{fault.__name__}"
    return [f"backend={backend}", f"engine.env.PYTHONPATH={CHECKOUT}", *fault.overrides]

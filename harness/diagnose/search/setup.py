"""Describes an engine for the search. A setting is only a number here, so nothing can depend on its name."""

from dataclasses import dataclass
from enum import Enum, auto

from harness.core.evidence import Geometry

USUAL_BLOCK_TOKENS = 16


class Feature(Enum):
    """Names what an experiment can take away from an engine."""

    PADDING = auto()
    SPLIT = auto()
    WINDOW = auto()
    NARROW_WINDOW = auto()
    CHUNKS = auto()
    PREFIX_CACHING = auto()
    WIDE_BATCHES = auto()
    GRAPHS = auto()
    ASYNC_SCHEDULING = auto()
    TP = auto()
    PP = auto()
    DCP = auto()
    CONNECTOR = auto()


@dataclass(frozen=True)
class Change:
    """Takes a feature away. `size` is that of the block, window, chunk or batch that the engine gets instead."""

    without: Feature
    size: int = 0

    @property
    def alters_the_model(self) -> bool:
        return self.without in (Feature.WINDOW, Feature.NARROW_WINDOW)

    def took_effect(self, geometry: Geometry, chunked: bool) -> bool:
        """Checks the engine, which may overrule a flag, as it does the block size of a hybrid model."""
        effects = {
            Feature.PADDING: not is_padded(geometry),
            Feature.SPLIT: not is_split(geometry),
            Feature.WINDOW: geometry.lacks_window,
            Feature.NARROW_WINDOW: geometry.window_tokens == self.size,
            Feature.CHUNKS: not chunked,
            Feature.PREFIX_CACHING: geometry.prefix_caching is False,
            Feature.WIDE_BATCHES: geometry.max_requests == self.size,
        }
        return effects.get(self.without, self.without not in deployed_features(geometry))


@dataclass(frozen=True)
class Pool:
    max_model_tokens: int
    blocks: int

    @classmethod
    def for_one_request(cls, geometry: Geometry, blocks: int) -> "Pool":
        """Adds block 0, which vLLM holds back, and one block for each window, which may straddle a boundary."""
        spare = 1 + sum(bool(group.window_tokens) for group in geometry.groups)
        return cls(blocks * (geometry.block_tokens or 0), blocks * len(geometry.groups) + spare)


@dataclass(frozen=True)
class Setup:
    """Lists the suspect's settings that are kept. The others stand as in the baseline."""

    kept: tuple[int, ...]
    pool: Pool | None = None
    change: Change | None = None


def is_padded(geometry: Geometry) -> bool:
    group = geometry.attention
    return group is not None and (group.padded_page_bytes or 0) > (group.page_bytes or 0) > 0


def is_split(geometry: Geometry) -> bool:
    group = geometry.attention
    return group is not None and (group.block_tokens or 0) > (group.kernel_block_tokens or 0) > 0


def kernel_block_tokens(geometry: Geometry) -> int:
    group = geometry.attention
    return (group and (group.kernel_block_tokens or group.block_tokens)) or USUAL_BLOCK_TOKENS


def deployed_features(geometry: Geometry) -> set[Feature]:
    """Returns the features of a deployment that any of its workers has."""
    features: set[Feature] = set()
    for worker in geometry.workers:
        is_on = {
            Feature.GRAPHS: worker.cuda_graphs not in (None, "off"),
            Feature.ASYNC_SCHEDULING: worker.async_scheduling,
            Feature.TP: (worker.tp or 1) > 1,
            Feature.PP: (worker.pp or 1) > 1,
            Feature.DCP: (worker.dcp or 1) > 1,
            Feature.CONNECTOR: worker.kv_connector not in (None, "off"),
        }
        features.update(filter(is_on.get, is_on))
    return features

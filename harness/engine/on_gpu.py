"""What an engine on a GPU is told beyond its cell's keys, so that it depends on neither the network nor chance."""

from harness.core.cell import AUTO, ON, Cell
from harness.core.faults import FAULTS

FLASHINFER_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
FLASHINFER_CUBINS = "VLLM_HAS_FLASHINFER_CUBIN"
GPU_VARIABLES = (FLASHINFER_SAMPLER, FLASHINFER_CUBINS)
COMPILATION_FLAGS = ("--compilation-config", "--compilation_config", "-cc", "--enforce-eager", "--enforce_eager")


def gpu_env(cell: Cell) -> dict[str, str]:
    env = {FLASHINFER_SAMPLER: "0"}  # vLLM would compile it with nvcc at every start, and greedy requests never use it.
    if cell.backend == "FLASHINFER":
        # Otherwise vLLM asks a web server of NVIDIA's, and takes another decode kernel if that does not answer.
        env[FLASHINFER_CUBINS] = "1"
    return env


def graph_args(cell: Cell) -> list[str]:
    """Piecewise graphs leave the attention call to Python, which is where such a fault has to act."""
    acts_in_attention = cell.fault in FAULTS and not FAULTS[cell.fault].survives_replay
    words = [*cell.args, *(f"--{name}" for name, _ in cell.flags)]
    mode_is_chosen = cell.cuda_graphs not in (AUTO, ON) or any(word.startswith(COMPILATION_FLAGS) for word in words)
    if acts_in_attention and not mode_is_chosen:
        return ["--compilation-config.cudagraph_mode=PIECEWISE"]
    return []

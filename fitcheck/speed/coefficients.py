"""The speed model's coefficients. docs/speed-model.md says what each stands for."""

from msgspec import Struct


class Coefficients(Struct, frozen=True):
    """The defaults are guesses, which a refit starts from."""

    ram_efficiency: float = 0.8
    core_weights_per_s: float = 30e9  # of Q4_K
    core_attention_flops: float = 10e9
    core_uncached_flops: float = 4e9  # the wait for a KV cache that is past the CPU's own
    core_state_bytes_per_s: float = 2e9
    further_token_share: float = 0.5  # of a core's time for a batch's first token
    gpu_efficiency: float = 0.8
    gpu_vector_flops_share: float = 0.4  # of the FP32 rate, for a few tokens
    gpu_matrix_flops_share: float = 1.5  # for many
    gpu_operation_s: float = 1.5e-6
    pcie_efficiency: float = 0.8
    staging_bytes_per_s: float = 20e9
    split_s: float = 20e-6
    batch_s: float = 0.5e-3  # to set up a graph and choose a token
    expert_reuse: float = 4  # a MoE cache misses (the share of experts that it lacks) ** this


GUESSED = Coefficients()
FITTED = GUESSED

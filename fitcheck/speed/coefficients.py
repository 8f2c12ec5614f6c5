"""The speed model's coefficients. docs/speed-model.md says what each stands for."""

from msgspec import Struct


class Coefficients(Struct, frozen=True):
    ram_efficiency: float
    core_weights_per_s: float  # of Q4_K
    core_attention_flops: float
    core_uncached_bytes_per_s: float
    core_state_bytes_per_s: float
    further_token_share: float  # of a core's time for a batch's first token
    gpu_efficiency: float
    gpu_flops_per_fp32_flop: float
    gpu_operation_s: float
    pcie_efficiency: float
    staging_bytes_per_s: float
    split_s: float
    expert_reuse: float  # a MoE cache misses (the share of experts that it cannot hold) ** this


FITTED = Coefficients(
    ram_efficiency=0.85,
    core_weights_per_s=25e9,
    core_attention_flops=9e9,
    core_uncached_bytes_per_s=0.4e9,
    core_state_bytes_per_s=2e9,
    further_token_share=0.35,
    gpu_efficiency=0.8,
    gpu_flops_per_fp32_flop=1.7,
    gpu_operation_s=1.2e-6,
    pcie_efficiency=0.8,
    staging_bytes_per_s=19e9,
    split_s=20e-6,
    expert_reuse=5.0,
)

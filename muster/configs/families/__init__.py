"""The architectures that muster runs, by the `model_type` of their config.json."""

from muster.configs.families.base import Family
from muster.configs.families.compressed import DeepSeekV4
from muster.configs.families.grouped import Glm4Moe, GraniteMoe, Llama, Qwen2, Qwen3, Qwen3Moe
from muster.configs.families.hybrid import Glm5Next, KimiLinear
from muster.configs.families.latent import DeepSeekV3, DeepSeekV32, GlmMoeDsa, KimiK2

FAMILIES: dict[str, type[Family]] = {
    "deepseek_v32": DeepSeekV32,
    "glm_moe_dsa": GlmMoeDsa,
    "deepseek_v3": DeepSeekV3,
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "glm4_moe": Glm4Moe,
    "granitemoe": GraniteMoe,
    "kimi_k2": KimiK2,
    "kimi_linear": KimiLinear,
    "deepseek_v4": DeepSeekV4,
    "glm5_next": Glm5Next,
}

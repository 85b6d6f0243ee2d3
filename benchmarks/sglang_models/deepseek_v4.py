"""SGLang's DeepSeek-V4, for a model that is one rank's slice.

FlashMLA takes no fewer than 64 heads. SGLang pads a rank's heads to that many, but only if it knows that it is a rank.
"""

from typing import Any

from sglang.srt.models import deepseek_v4


class DeepseekV4ForCausalLM(deepseek_v4.DeepseekV4ForCausalLM):  # type: ignore[misc]
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        for layer in self.model.layers:
            layer.self_attn.attn_tp_size = 64 // config.num_attention_heads


EntryClass = DeepseekV4ForCausalLM

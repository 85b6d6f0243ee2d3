"""From logits to tokens: the sampler, grammars and drafts."""

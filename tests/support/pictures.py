"""Seeded images, requests with them, and what transformers' Kimi-K2.5 makes of those."""

import base64
import io

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image

from muster.configs.hf_config import read_geometry
from muster.front.images.decoding import decoded
from muster.protocol.requests import Sampling, Submit, Token
from tests.support.checkpoints import IMAGE_TOKEN, oracle, tiny_checkpoint

MODEL = "kimi_k25"


def picture(seed, width=84, height=56):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def request_of(number, parts, **sampling):
    """Each part is a list of ids, or a picture."""
    sizes, prompt, images = read_geometry(tiny_checkpoint(MODEL)).vision, [], []
    for part in parts:
        if isinstance(part, Image.Image):
            images.append(replace(decoded(saved(part), sizes), start=len(prompt)))
        prompt += part if isinstance(part, list) else [IMAGE_TOKEN] * images[-1].tokens
    return Submit(number, prompt, Sampling(images=tuple(images), **sampling))


def by_transformers(prompt, pictures, tokens):
    """Its own choice at each of `tokens`, with all log-probabilities. The pictures' sides are whole tokens."""
    planes = [torch.from_numpy(np.array(each)).permute(2, 0, 1) / 127.5 - 1 for each in pictures]
    patches = [each.unfold(1, 14, 14).unfold(2, 14, 14).permute(1, 2, 0, 3, 4) for each in planes]
    model, ids = oracle(MODEL), torch.tensor([prompt + tokens[:-1]])
    with torch.no_grad():
        grids = torch.tensor([[1, *each.shape[:2]] for each in patches])
        features = model.model.get_image_features(torch.cat([each.flatten(0, 1) for each in patches]), grids)
        embedded = model.get_input_embeddings()(ids)
        embedded[0, : len(prompt)][ids[0, : len(prompt)] == IMAGE_TOKEN] = torch.cat(features.pooler_output)
        hidden = model.model.language_model(inputs_embeds=embedded).last_hidden_state
        rows = model.lm_head(hidden[0, len(prompt) - 1 :]).log_softmax(1)
    return [Token(0, int(row.argmax()), None, float(row.max()), tuple(enumerate(row.tolist()))) for row in rows]

"""Images in a chat: the files that people send, their URLs, and the official clients against a real deployment."""

import asyncio
import base64
import dataclasses
import io
import random
import re
import shutil
import struct

import anthropic
import msgspec
import numpy as np
import openai
import pytest
import tokenizers
from aiohttp import web
from PIL import Image, ImageOps

from muster.configs.options import load_settings
from muster.configs.presets import PRESETS
from muster.errors import ConfigError, RequestError
from muster.front.images import urls
from muster.front.images.budget import front_budget
from muster.front.images.decoding import decoded
from muster.front.images.request_images import Viewing
from tests.front.harness import EOS, HANG, HELLO, Front, error_of
from tests.support.checkpoints import IMAGE_TOKEN, VOCAB, tiny_checkpoint
from tests.support.deployments import deploy, wait_for
from tests.support.pictures import MODEL, by_transformers, data_url, picture, saved
from tests.support.sabotage import CURSE, on_curse, segfault

CHAT = "/v1/chat/completions"
SIZES = PRESETS["kimi-k2.5"].vision
PHOTO = picture(0, 3, 2).resize((84, 56), Image.Resampling.BICUBIC)  # smooth, so that JPEG keeps it
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ ' t1 <|media_pad|> t2 ' if part.type == 'image_url' else part.text }}{% endfor %}{% endif %} t3 {% endfor %}"
)


def pixels(data):
    image = decoded(data, SIZES)
    return np.frombuffer(image.pixels, np.uint8).reshape(image.height, -1, 3).astype(int)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(PHOTO.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)


def with_a_mistyped_tag():
    tags = struct.pack("<HHHII HHI4s I", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)  # its XResolution is a text
    return saved(PHOTO.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=b"Exif\0\0II*\0\10\0\0\0" + tags, quality=95)


def see_through():
    (image := PHOTO.copy()).putalpha(0)
    return saved(image)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (turned(), PHOTO),
        (with_a_mistyped_tag(), PHOTO),
        (saved(PHOTO, exif=b"junk"), PHOTO),
        (saved(Image.new("I;16", PHOTO.size, 1000), transparency=1000), Image.new("RGB", PHOTO.size, "white")),
        (saved(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO),
        (saved(PHOTO, "JPEG", progressive=True, quality=95) + b"a maker's trailer", PHOTO),
        (saved(PHOTO, "WEBP", lossless=True), PHOTO),
        (saved(PHOTO, "GIF", save_all=True, append_images=[ImageOps.invert(PHOTO)]), PHOTO),
        (saved(PHOTO.convert("L")), PHOTO.convert("L")),
        (saved(Image.fromarray(np.array(PHOTO.convert("L")).astype(np.uint16) * 257)), PHOTO.convert("L")),
        (see_through(), Image.new("RGB", PHOTO.size, "white")),
    ],
    ids=["exif", "odd", "junk", "clear", "cmyk", "progressive", "webp", "animated", "grey", "16 bits", "alpha"],
)
def test_an_ordinary_file_gives_what_a_viewer_shows(data, expected):
    assert np.abs(pixels(data) - np.array(expected.convert("RGB"))).mean() < 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(PHOTO, exif=exif)
    assert (pixels(data) == np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))).all()


@pytest.mark.parametrize(
    ("size", "padded"),
    [((1, 1), (28, 28)), ((85, 56), (112, 56)), ((4032, 3024), (2072, 1568)), ((9000, 3), (7168, 28))],
)
def test_it_is_scaled_and_padded_to_the_sizes_that_transformers_gives(size, padded):
    result = pixels(saved(Image.new("1", size, 1)))
    assert result.shape[1::-1] == padded and result[0, 0, 0] == 255 and result[-1, -1, 0] == 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "none of the formats JPEG, PNG"),
        (saved(PHOTO, "TIFF"), "none of the formats"),
        (saved(PHOTO, "JPEG")[:-200], "damaged .*truncated"),
        (saved(Image.new("1", (8001, 8000))), "more than 64,000,000 pixels"),
        (saved(Image.new("1", (1, 65_536))), "65,535 on a side"),
    ],
    ids=["empty", "tiff", "truncated", "huge", "thin"],
)
def test_a_file_that_cannot_be_read_is_refused(data, message):
    with pytest.raises(RequestError, match=message):
        decoded(data, SIZES)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("data", [turned(), see_through(), saved(PHOTO, "WEBP"), saved(PHOTO, "GIF")], ids=len)
def test_damage_anywhere_is_a_refusal_or_an_image(data):
    dice, refused = random.Random(0), 0
    for _ in range(60):
        at = dice.randrange(14, 200)  # past a GIF's size, which would only make it slow
        try:
            assert decoded(data[:at] + dice.randbytes(2) + data[at + dice.randrange(4) :], SIZES).tokens
        except RequestError:
            refused += 1
    assert refused


def test_base64_as_people_write_it():
    data = saved(PHOTO)
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert urls.from_data_url(f"data:image/png;BASE64,{text.decode()}") == data


@pytest.mark.parametrize(
    ("path", "outcome"),
    [
        ("to?/image", None),
        ("signed%7E?by=a%2Fb c", None),
        ("to?http://localhost:{port}/image", "'localhost' is not among --allowed-media-domains"),
        ("to?file:///image.png", "must begin with"),
        ("round", "redirected more than 3"),
        ("absent", "answered 404"),
        ("large", "larger than 1,000 bytes"),
        ("slow", "did not arrive"),
    ],
)
def test_fetching(monkeypatch, path, outcome):
    async def answer(request):
        if request.path in ("/to", "/round"):
            raise web.HTTPFound(request.query_string or "/round")
        if request.path == "/slow":
            await asyncio.sleep(60)
        body = {"/image": b"bytes", "/signed%7E?by=a%2Fb%20c": b"bytes", "/large": bytes(1001)}.get(request.raw_path)
        return web.Response(body=body, status=200 if body else 404)

    async def fetched():
        await (runner := web.ServerRunner(web.Server(answer, handler_cancellation=True))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            port = runner.addresses[0][1]
            return await urls.fetch(f"http://127.0.0.1:{port}/{path.format(port=port)}", ["127.0.0.1"], 1000)
        finally:
            await runner.cleanup()

    if path == "slow":
        monkeypatch.setattr(urls, "_FETCH_S", 0.2)
    if outcome is None:
        assert asyncio.run(fetched()) == b"bytes"
    else:
        with pytest.raises(RequestError, match=outcome):
            asyncio.run(fetched())


@pytest.mark.parametrize("host", ["https://a.example/", "*.a.example", "localhost:8111"])
def test_a_host_that_could_never_match_is_refused(host):
    with pytest.raises(ConfigError, match=f"no scheme, port or \\*, not '{re.escape(host)}'"):
        load_settings({"model": "demo", "allowed_media_domains": ["::1", "10.0.0.1", "A-b.example", host]})


@pytest.fixture(scope="module")
def seeing_front(smollm_text):
    viewing = Viewing(msgspec.structs.replace(SIZES, token=5), "<", ">", hosts=(), most_bytes=0)
    with Front(dataclasses.replace(smollm_text, viewing=viewing)) as front:
        yield front


def showing(*urls):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}


def test_decoded_images_share_one_budget_until_their_requests_end(seeing_front, monkeypatch):
    front, budget, size = seeing_front, front_budget(), 84 * 56 * 3
    monkeypatch.setattr(budget, "limit_bytes", 3 * size)
    two = {"messages": [showing(*(data_url(saved(picture(seed))) for seed in range(2)))]}
    front.engine.reset([HANG], [EOS])
    with front.posted(CHAT, two):
        wait_for(lambda: front.engine.requests)
        refused = front.http.post(CHAT, json=two)
        assert error_of(refused, 429)["code"] == "too_many_images" and refused.headers["Retry-After"]
        assert front.http.post(CHAT, json={"messages": HELLO}).status_code == 200
        wait_for(lambda: budget.held_bytes == 2 * size)
    wait_for(lambda: budget.held_bytes == 0)
    for path, more, status in ((CHAT, {}, 200), ("/tokenize", {}, 200), (CHAT, {"max_tokens": 9999}, 400)):
        assert front.http.post(path, json=two | more).status_code == status
        wait_for(lambda: budget.held_bytes == 0)


def test_an_earlier_image_that_cannot_be_read_is_left_out(seeing_front):
    seeing_front.engine.reset()
    earlier = showing(data_url(b"junk"), data_url(saved(PHOTO)), "http://127.0.0.1/a.png")
    seeing_front.chat([earlier, {"role": "assistant", "content": "Hm"}, *HELLO])
    shown = f"<{seeing_front.text.tokenizer.decode([5] * 6)}>"
    assert re.search(rf"out: it is damaged.*]{shown}\[image left out: the host", seeing_front.last_prompt)
    ids, sampling = seeing_front.engine.requests[-1]
    assert [(image.start, image.tokens) for image in sampling.images] == [(ids.index(5), 6)]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Its tokens are t1, t2 and so on. A rank dies once, soon after a prompt that ends in the curse."""
    folder = shutil.copytree(tiny_checkpoint(MODEL), tmp_path_factory.mktemp("images") / "model")
    words = {f"t{index}": index for index in range(1, VOCAB)} | {"<|media_pad|>": IMAGE_TOKEN}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t4"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    dies = on_curse(segfault, ranks=[1], starts=1, steps_later=4)
    with deploy(folder, tp=2, pp=2, chunked_prefill_size=16, max_total_tokens=1024, before=dies) as started:
        yield started


def chat(deployment, *contents, **more):
    def part(each):
        return {"type": "image_url", "image_url": {"url": each, "detail": "auto"}} if ":" in each else text(each)

    def text(words):
        return {"type": "text", "text": words}

    messages = [{"role": "user", "content": list(map(part, content))} for content in contents]
    api = openai.OpenAI(base_url=f"{deployment.url}/v1", api_key="unused", max_retries=0)
    return api.chat.completions.create(model="", messages=messages, temperature=0, **{"max_tokens": 12} | more)


def assert_as_transformers(words, prompt, pictures):
    tokens = [int(word[1:]) for word in words.split()]
    assert len(tokens) == 12 and tokens == [token.id for token in by_transformers(prompt, pictures, tokens)]


@pytest.mark.xdist_group("images")
def test_a_conversation_with_images_survives_a_restart_and_equals_transformers(deployment):
    first, second = picture(1, 196, 112), picture(2)
    curse = " ".join(f"t{token}" for token in CURSE)
    reply = chat(deployment, ["t9", data_url(saved(first))], [data_url(saved(second)), "t8", curse])
    prompt = [9, 1, *[IMAGE_TOKEN] * 28, 2, 3, 1, *[IMAGE_TOKEN] * 6, 2, 8, *CURSE, 3]
    assert reply.usage.prompt_tokens == len(prompt) and deployment.status().restarts == 1
    assert_as_transformers(reply.choices[0].message.content, prompt, [first, second])


@pytest.mark.xdist_group("images")
def test_the_other_apis_take_images_too(deployment):
    data, prompt = saved(picture(3)), [1, *[IMAGE_TOKEN] * 6, 2, 7, 3]
    content = [{"type": "input_image", "image_url": data_url(data)}, {"type": "input_text", "text": "t7"}]
    response = openai.OpenAI(base_url=f"{deployment.url}/v1", api_key="unused").responses.create(
        model="", input=[{"role": "user", "content": content}], temperature=0, max_output_tokens=12
    )
    assert_as_transformers(response.output_text, prompt, [picture(3)])
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    asked = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "t7"}]}]
    api = anthropic.Anthropic(base_url=deployment.url, api_key="unused").messages
    reply = api.create(model="", messages=asked, max_tokens=12, extra_body={"temperature": 0})
    assert reply.content[0].text == response.output_text
    assert api.count_tokens(model="", messages=asked).input_tokens == len(prompt)
    asked[0]["content"][0]["source"] = {"type": "file", "file_id": "a"}
    with pytest.raises(anthropic.BadRequestError, match="muster keeps no files"):
        api.count_tokens(model="", messages=asked)


@pytest.mark.xdist_group("images")
def test_text_never_passes_for_an_image(deployment):
    assert chat(deployment, ["<|media_pad|>", data_url(saved(PHOTO))]).usage.prompt_tokens == 1 + 8 + 1


@pytest.mark.xdist_group("images")
@pytest.mark.parametrize(
    ("parts", "more", "message"),
    [
        ([*[data_url(saved(PHOTO))] * 2, data_url(saved(PHOTO)[:300])], {}, "image 3 cannot be read: it is damaged"),
        (["data:image/png,abc"], {}, "must begin like"),
        (["http://127.0.0.1/a.png"], {}, "not among --allowed-media-domains"),
        ([f"data:;base64,{number}" for number in range(65)], {}, "may have 64 images"),
        ([data_url(saved(Image.new("1", (700, 700))))], {"n": 128}, "65,536 tokens"),
        ([data_url(saved(Image.new("1", (1000, 1000))))], {}, "maximum context length is 1024"),
    ],
    ids=["damaged", "not base64", "not allowed", "many", "choices", "long"],
)
def test_a_refusal_names_its_cause(deployment, parts, more, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(deployment, parts, **more)

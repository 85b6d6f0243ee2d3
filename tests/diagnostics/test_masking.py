import time

import pytest

from muster.system.masking import Masker, is_secret

SECRET = "s3cr3tV4lue"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("https://me:$@hub.example/x", "https://***@hub.example/x"),
        ("https://$@hub.example", "https://***@hub.example"),
        ("redis://:p@/$@db.example:6379", "redis://***@db.example:6379"),
        ("via me:$@proxy.example:3128", "via ***@proxy.example:3128"),
        ("https://hub.example/f?a=1&access_token=$&b=2", "https://hub.example/f?a=1&access_token=***&b=2"),
        ("https://s3.example/f?X-Amz-Signature=$", "https://s3.example/f?X-Amz-Signature=***"),
        ("serve --api-key $ --port 1", "serve --api-key *** --port 1"),
        ("serve --verbose --hf-token=$", "serve --verbose --hf-token=***"),
        ("ARGS='--password \"two $\" -v'", "ARGS='--password *** -v'"),
        ('{"env": {"HF_TOKEN": "$", "A": "b"}}', '{"env": {"HF_TOKEN": ***, "A": "b"}}'),
        ("Authorization: Bearer $", "Authorization: Bearer ***"),
        ("bad token hf_$$", "bad token ***"),
    ],
)
def test_secrets_are_known_by_their_shape(text, masked):
    assert Masker({}).text(text.replace("$", SECRET)) == masked
    assert Masker({}).text(masked) == masked


@pytest.mark.parametrize(
    "text",
    ["gpu@10.0.0.1 and gpu@fd77::1", "node a@1: no connection to [fd77::2]:80", "--max-total-tokens 8", "a.b/c?d=e"],
)
def test_other_text_is_left_alone(text):
    assert Masker({"RAY_AUTH_MODE": "token", "A_KEY": "a", "TOKENIZERS_PARALLELISM": "connection"}).text(text) == text


def test_a_secret_variables_value_is_masked_wherever_it_shows():
    assert Masker({"MY_PASSWORD": SECRET}).text(f"cannot open /run/{SECRET}/x") == "cannot open /run/***/x"


def test_names_of_secrets():
    secret = [
        "HF_TOKEN",
        "HUGGING_FACE_HUB_TOKEN",
        "RAY_AUTH_TOKEN",
        "MUSTER_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "apiKey",
    ]
    plain = ["RAY_AUTH_MODE", "HF_TOKEN_PATH", "NCCL_IB_PKEY", "PYTHONPATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"]
    assert [name for name in secret + plain if is_secret(name)] == secret


@pytest.mark.parametrize("piece", ["a", "a=", "://", "a:", "--a ", '="', "a:b,", "a@", "key='"])
def test_the_longest_value_that_a_variable_can_have_is_masked_quickly(piece):
    began = time.process_time()
    Masker({}).text(piece * (2**17 // len(piece)))
    assert time.process_time() - began < 2

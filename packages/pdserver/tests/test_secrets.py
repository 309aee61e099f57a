"""Secrets are learnt by their names, and then masked wherever their values turn up."""

import json
from urllib.parse import quote

import pytest

from splitrig.pdserver._fleet import secrets
from splitrig.pdserver.seams import ProcessPlan, Secrets, log_tail, masked


def test_secrets_are_masked_and_their_lookalikes_are_not():
    plain = ["--max-total-tokens", "8192", "--input-key", "messages", "--label-key=label"]
    plain += ["--kt-max-deferred-experts-per-token", "2048", "--ssl-keyfile", "/a/key.pem"]
    secret = ["--wandb-key", "s", "--hf-token=s", "--control-plane-api-keys", "s", "s"]
    hidden = ["--wandb-key", "***", "--hf-token=***", "--control-plane-api-keys", "***", "***"]
    assert masked(secret + plain) == hidden + plain
    plain += ["--url", "http://host:80/a@b", "http://[::1]:80/a@b", "--note", "tokens: 4096"]
    assert masked(plain) == plain
    assert masked("redis://u:hunter/2@host:1") == "redis://***@host:1"
    config = '{"aws_secret_access_key": "s", "bucket": "b"}'
    assert masked(["--config", config])[1] == config.replace('"s"', '"***"')
    env = {"WANDB_API_KEY": "s", "URL": "http://u:s@h/", "MAX_TOKENS_PER_RANK": "1", "GONE": None}
    assert ProcessPlan("p", (), env).to_json()["env"] == {
        "WANDB_API_KEY": "***",
        "URL": "http://***@h/",
        "MAX_TOKENS_PER_RANK": "1",
    }


@pytest.mark.parametrize(
    "given",
    [
        ["--key", "hunter2"],
        ["--hf-token hunter2"],
        ["--header", "Authorization=Bearer hunter2"],
        ["--url=https://host/path?a=1&token=hunter2&b=2"],
        {"LICENSE_KEY": "hunter2"},
        {"OPENAI_KEY": "hunter2"},
        {"AWS_ACCESS_KEY_ID": "hunter2"},
        {"OTEL_EXPORTER_OTLP_HEADERS": "a=1,authorization=Basic hunter2"},
        ["--headers", "a=1,token=hunter2"],
        {"GITHUB_PAT": "hunter2"},
        {"HF_TOKEN_READ": "hunter2"},
        ["--watermark-key", "hunter2"],
        ["--watermark-key-b=hunter2"],
        ["--config", '{"a": {"secretKey": "hunter2"}}'],
        ["--config", '{"api_keys": ["hunter2"]}'],
        ["--config", '{"credentials": {"id": "hunter2"}}'],
        ["--config", json.dumps({"inner": json.dumps({"password": "hunter2"})})],
        ["--config", "{'password': 'hunter2'}"],
        ["--config", '{"endpoint": "redis://:hunter2@host:1"}'],
        {"STORE": "AccountName=a;AccountKey=hunter2"},
        {"EXTRA_ARGS": "--page-size 16 --hf-token hunter2"},
        ["--header", "X-Api-Key: hunter2"],
        ["--header", "Authorization: Token hunter2"],
        ["--config", "{host: a, password: hunter2}"],
        {"REDISCLI_AUTH": "hunter2"},
    ],
)
def test_a_secret_is_found_however_it_is_passed(given):
    found = set()
    assert "hunter2" not in str(masked(given, found=found))
    assert "hunter2" in found


@pytest.mark.parametrize(
    "spell", [str, repr, json.dumps, quote, lambda text: repr(json.dumps({"a": text}))]
)
def test_a_value_is_masked_however_a_program_spells_it(spell):
    secret = 'hunter2 \\ "\xe9 hunter3'
    assert "hunter" not in Secrets({secret}).scrub({"said": [f"got {spell(secret)}"]})["said"][0]


def test_a_switch_with_a_secrets_name_is_not_sought_by_value():
    masked(
        {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "true", "USE_AUTH": "False"}, found=(found := Secrets())
    )
    assert found.scrub('{"a": true} b=False') == '{"a": true} b=False'


def test_inherited_secrets_leave_out_switches_paths_and_users(tmp_path):
    environ = {
        "HF_TOKEN": "hf_hunter2",
        "https_proxy": "http://me:hunter2hunter2@proxy:1",
        "USE_API_KEY": "true",
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path),
        "DOCKER_HOST": "ssh://buildbot1@host",
        "PWD": "/gone/by/now",
    }
    assert Secrets.inherited(environ) == {"hf_hunter2", "me:hunter2hunter2", "hunter2hunter2"}


@pytest.mark.parametrize(
    "value", ['{"password": "hunter22"}', "authorization=Bearer hunter22", "--hf-token hunter22"]
)
def test_an_inherited_variable_of_any_name_may_hold_a_secret(value):
    assert "hunter22" in Secrets.inherited({"SETTINGS": value})


@pytest.mark.timeout(5)
@pytest.mark.parametrize("unit", ["k=1,", "://a:", "a='", "--a "])
def test_a_long_line_is_masked_in_linear_time(unit):
    line = unit * 30_000
    assert Secrets().scrub_log(f"{line} token=hunter2").endswith("token=***")


@pytest.mark.parametrize(
    "line",
    [
        "ServerArgs(port=1, watermark_key='hunter2', api_key=None)",
        repr({"config": json.dumps({"secret_key": "hunter2"})}),
        json.dumps({"config": json.dumps({"secret_key": "hunter2"})}),
        "Command '['serve', '--hf-token', 'hunter2']' failed",
        "GET https://host/blob?sv=1&sig=hunter2",
    ],
)
def test_a_log_is_masked_by_name_when_no_value_is_known(line):
    assert Secrets().scrub_log(line) == line.replace("hunter2", "***")


def test_a_tail_is_masked_before_its_lines_are_cut(tmp_path):
    (log := tmp_path / "log").write_text("x" * 393 + "hunter2hunter2\n")
    assert log_tail(log, Secrets({"hunter2hunter2"})) == "x" * 393 + "***"


def test_a_file_is_masked_in_place_across_its_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_PIECE_BYTES", 16)
    (log := tmp_path / "log").write_bytes(b"\xff a hunter2\n" * 20)
    Secrets({"hunter2"}).scrub_file(log)
    assert log.read_bytes() == b"\xff a *******\n" * 20

"""Tokens and keys never reach runs/, reports or bundles."""

import json
import shlex

import pytest

from harness.config.grid import expand, literal
from harness.diagnose.pasted.command import read_command
from harness.engine.build import find_build
from harness.util.credentials import blank, is_secret, is_secret_name, refuse_secrets
from harness.util.errors import UsageError
from harness.util.files import write_atomic
from tests.conftest import ONE_CELL

SECRETS = {"HF_TOKEN": "made-up-hub-token-1", "AWS_SECRET_ACCESS_KEY": "made/up+aws/key/2", "PGPASSWORD": "made-up-3"}


@pytest.fixture
def exported(monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "lines",
    [
        ["engine.env.AWS_ACCESS_KEY_ID=hush"],
        ["baseline.engine.env={SECRET_SALT: hush}", "baseline.engine.env={}"],
        ["engine.args='--api-key hush'", "engine.args=[]"],
        ["engine.args=[--model-loader-extra-config.s3_secret_access_key,hush]"],
        [literal("engine.args", """--kv-transfer-config '{"extra": {"accessToken": "hush-hush"}}'""")],
        ["model=https://user:hush@127.0.0.1/model"],
        ["engine.env.URL=https://127.0.0.1/model?X-Amz-Signature=hush"],
        ["engine.env.HEADER=Bearer hush-hush"],
        ["engine.env.A=hf_" + "hush" * 9],
        ["name=${oc.env:HF_TOKEN}"],
        ["engine.env.A=a,${oc.env:ALIAS}"],
        [f"engine.env.A={SECRETS['PGPASSWORD']}"],
        ["launcher=ray", "hydra.launcher.ray.init.runtime_env.env_vars.HF_TOKEN=hush"],
    ],
    ids=lambda lines: lines[-1][:30],
)
def test_a_secret_that_would_be_stored_is_refused_and_not_repeated(cli, exported, monkeypatch, lines):
    monkeypatch.setenv("ALIAS", SECRETS["HF_TOKEN"])
    code, output, error = cli("sweep", "--dry-run", "platform=cpu", *lines)
    assert (code, "Export it" in error) == (2, True), error
    assert not [secret for secret in ("hush", *SECRETS.values()) if secret in output + error]


def test_nor_may_a_file_hold_one(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("name: a\nengine:\n  env: {A: '${oc.env:MY_API_KEY}'}")
    with pytest.raises(UsageError, match=r"mine.yaml, line 3: engine.env.A holds the value of MY_API_KEY"):
        expand(["experiment=mine"], tmp_path)
    (tmp_path / "pool.yaml").write_text("env: {POOL: 'redis://:hush@127.0.0.1'}\nproof: {log: [a]}")
    with pytest.raises(UsageError, match=r"pool.yaml: env.POOL holds a password in a URL"):
        expand([f"allocator={tmp_path}/pool.yaml"])


def test_what_only_resembles_a_secret_is_let_through(monkeypatch):
    monkeypatch.setenv("BUILDKITE_STEP_KEY", "kv-accuracy-sweep-nightly")
    overrides = json.dumps({"eos_token": "<|endoftext|>", "num_experts_per_token": 8})
    words = ["kv-accuracy-sweep-nightly", "--max-num-batched-tokens 64", overrides, "ssh://git@127.0.0.1:22/a"]
    refuse_secrets(words)
    assert list(map(blank, words[1:])) == words[1:]
    flagged = {name for name in find_build(None).variable_names() if is_secret_name(name)}
    assert "VLLM_API_KEY" in flagged and all(name.endswith(("KEY", "KEY_ID", "TOKEN")) for name in flagged), flagged


HUSH = "hu5hHu5hhu5hHu5h"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization=Basic {HUSH}"),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"tenant=a,authorization=Basic%20{HUSH}"),
        ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", f"x-team={HUSH}"),
        ("EXTRA", f"X-Api-Key: {HUSH}"),
        ("API_KEYS", f"{HUSH},another-key"),
        ("DB_PWD", HUSH),
        ("SMTP_PASS", HUSH),
        ("BACKEND_TOKEN", HUSH),
        ("KVHARNESS_AGAINST_KEY", HUSH),
        ("REGISTRY_CREDENTIALS", HUSH),
        ("STORAGE", f"AccountName=me;AccountKey={HUSH}==;EndpointSuffix=a"),
        ("DATABASE", f"Server=a;Uid=me;Pwd={HUSH};"),
        ("DATABASE", f"host=a password={HUSH} user=me"),
        ("HTTPS_PROXY", f"http://me:a/{HUSH}@127.0.0.1:1"),
        ("HTTPS_PROXY", f"http://me:12/{HUSH}@127.0.0.1:1"),
        ("HTTPS_PROXY", f"http://me@corp:a@#{HUSH}@127.0.0.1"),
        ("HTTPS_PROXY", f"me:{HUSH}@127.0.0.1:3128"),
        ("SETTINGS", f'{{"client_secret": "{HUSH}"}}'),
        ("IDENTITY", f"-----BEGIN RSA PRIVATE KEY-----\n{HUSH}\n-----END RSA PRIVATE KEY-----"),
    ],
)
def test_every_command_and_log_knows_the_same_secrets(monkeypatch, name, value):
    with pytest.raises(UsageError, match="Export it") as refusal:
        expand([literal(f"engine.env.{name}", value)])
    assert HUSH not in str(refusal.value)
    assert HUSH not in blank(f"INFO {name}={value} started")
    assert HUSH not in blank(repr({name: value}))
    monkeypatch.setenv(name, "")
    assert read_command(f"{name}={shlex.quote(value)} vllm serve m").command.shell() == "vllm serve m"
    assert HUSH not in blank(f"the engine said {value}")  # read_command has exported it.


@pytest.mark.parametrize("value", ["HuggingFaceTB/SmolLM2-135M-Instruct", "3f2a9c1d7e5b4a6f8c0d3f2a9c1d7e5b4a6f8c0d"])
@pytest.mark.parametrize("name", ["BUILD_CACHE_KEY", "MODEL_KEY", "BUILDKITE_STEP_KEY"])
def test_an_ordinary_variable_changes_and_refuses_nothing(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("ANY_OTHER_KEY", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert expand(["platform=cpu", f"engine.args=[--revision,{value}]", f"engine.env.{name}={value}"]).groups
    assert blank(f"loading {value}") == f"loading {value}"
    assert read_command(f"{name}={value} vllm serve m").command.env == {name: value}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("--max-num-batched-tokens", "64"),
        ("--long-prefill-token-threshold", "64"),
        ("--tokenizer", "http://127.0.0.1:8000/tokenizer@main"),
        ("--allow-credentials", ""),
        ("--allowed-headers", '["Authorization"]'),
        ("--ssl-keyfile", "server.key"),
        ("--hf-overrides.eos_token", "END"),
        ("--hf-overrides", '{"num_key_value_heads": 2, "pad_token": "padding-token", "token": 50256}'),
        ("--compilation-config", '{"inductor_passes": {"post_pass": "my.module.fuse"}}'),
        ("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", "256"),
        ("ENABLE_FUSION_PASS", "1"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "keys/account.json"),
        ("OLDPWD", "/no/such/folder"),
        ("IMAGE", "vllm:v1@sha256:12345abcdef"),
    ],
)
def test_an_ordinary_setting_is_no_secret(name, value):
    assert not is_secret(name, value)
    refuse_secrets(f"{name} {value}")


@pytest.mark.parametrize(
    "prose",
    [
        "Count the cookies: add them",
        "Keep it a secret: never give the password: it's mine",
        "Use Basic 3rd-grade arithmetic on Bearer instruments.",
    ],
)
def test_prose_is_no_secret(prose):
    grid = expand([*ONE_CELL, literal("accuracy.system_instruction", prose)])
    assert grid.config.accuracy.system_instruction == blank(prose) == prose


def test_any_other_name_of_a_key_is_refused_and_blanked():
    with pytest.raises(UsageError, match="Export it"):
        expand([f"engine.env.SERVICE_KEY={HUSH}"])
    assert blank(f"SERVICE_KEY={HUSH} key=a") == "SERVICE_KEY=*** key=a"


def test_logs_are_blanked(exported, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:proxy-word@127.0.0.1:1")
    text = f"a {SECRETS['PGPASSWORD']} proxy-word s3://u:p@h https://h/?token=abc&b=1 Bearer abcdefg1"
    assert blank(text) == "a *** *** s3://u:***@h https://h/?token=***&b=1 Bearer ***"


def test_evidence_is_stored_as_it_is(monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", "The answer is 18.")
    write_atomic(tmp_path / "samples.jsonl", json.dumps({"text": "The answer is 18."}))
    assert json.loads((tmp_path / "samples.jsonl").read_text()) == {"text": "The answer is 18."}


@pytest.mark.engine
@pytest.mark.long
def test_an_engine_that_logs_its_environment_leaks_nothing(sweep, workspace, exported, tmp_path, monkeypatch):
    """A worker extension prints the secrets, and in one cell dies with them in its message."""
    monkeypatch.setenv("KVHARNESS_ENGINE_SECRETS", ",".join(SECRETS))
    (tmp_path / "talkative.py").write_text(
        "import os\nfrom harness.plugin.probe import Probe\n"
        f"said = ' '.join('said:' + os.environ[name] for name in {list(SECRETS)})\n"
        "print(said, flush=True)\n"
        "if os.getenv('KVHARNESS_PADDING'):\n    raise RuntimeError(said)\n"
    )
    run = sweep(
        "name=secrets",
        "padding=align",
        "probes.enabled=false",
        f"engine.env.PYTHONPATH={tmp_path}",
        "engine.args=[--worker-extension-cls,talkative.Probe]",
    )
    assert [cell.result.state for cell in run.cells] == ["measured", "error"]
    assert "said:*** said:*** said:***" in run.cells[1].verdict.reason
    stored = {path: path.read_bytes() for path in workspace.glob("r*/secrets/**/*") if path.is_file()}
    assert {path.name for path, content in stored.items() if b"said:***" in content} >= {"server.log", "index.html"}
    assert not [path for path, content in stored.items() for secret in SECRETS.values() if secret.encode() in content]

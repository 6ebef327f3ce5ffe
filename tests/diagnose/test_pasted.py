"""Command lines as people paste them."""

import os
from unittest.mock import patch

import pytest

from harness.diagnose import settings
from harness.diagnose.pasted.command import read_command
from harness.diagnose.sources import source_of_command
from harness.util.errors import UsageError

PLAIN = "vllm serve org/model --block-size 32"
ARGS = "org/model --block-size 32"
CONFIG = """\
model: org/model
port: 9000
tensor_parallel_size: 2
kv-cache-dtype: fp8
block-size: 64
trust-remote-code: true
"""
FROM_CONFIG = "vllm serve org/model --tensor-parallel-size 2 --kv-cache-dtype fp8"


@pytest.fixture(autouse=True)
def shell(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(CONFIG)
    variables = {"HOME": "/home/me", "MODEL": "org/model", "TP": "2", "PATH": "/bin"}
    with patch.dict(os.environ, variables, clear=True):
        yield


@pytest.mark.parametrize(
    "text",
    [
        f"{PLAIN} &",
        f"{PLAIN}  # right with --block-size 16",
        f"# 16 isn't affected\n{PLAIN}\n",
        f"nohup {PLAIN} > out.log 2>&1 &",
        f"{PLAIN} >out.log 2>/dev/null",
        "vllm serve org/model >$LOG --block-size 32",
        f"{PLAIN} 2>&1 | tee -a out.log",
        f"cd $NOWHERE && time {PLAIN} |& tee log",
        "true && vllm serve org/model &> log --block-size 32",
        f"sudo -E -u me {PLAIN}",
        f"timeout 1h numactl --cpunodebind=0 taskset -c 0-7 {PLAIN}",
        f"uv run --with vllm --python python3.12 {PLAIN}",
        f"uvx vllm@0.30.0 serve {ARGS}",
        f"conda run -n vllm {PLAIN}",
        f"bash -lc '{PLAIN}'",
        "python3 -u -m vllm.entrypoints.openai.api_server --model=org/model --block_size 32",
        "uv run -m vllm.entrypoints.openai.api_server --block-size 32 --model org/model",
        f"python -m vllm.entrypoints.cli.main serve {ARGS}",
        f"$ {PLAIN}",
        f"# {PLAIN}",
        f"!{PLAIN}",
        f"(venv) me@box:~/src$ {PLAIN}\nINFO 01-01 [core.py:7] it's starting (pid 7\n",
        f"[root@box w]# {PLAIN}",
        f"```bash\r\n{PLAIN}\r\n```\r\n",
        "\ufeffvllm serve org/model \\\r\n  --block-size\N{NO-BREAK SPACE}32 \\\r\n",
        "vllm serve org/model \\  \n> --block-size 32",
        "vllm serve org/model \\ --block-size 32",
        "vllm serve 'org/'\"model\" --block-size $'32'",
        "vllm serve --block-size 32 org/model",
        "vllm serve $MODEL --block-size ${BLOCK:-32} ${EXTRA:-} ${MORE:+--seed $MORE} --port $PORT --api-key $KEY",
        'B=32; FLAGS="--block-size $B"\nvllm serve "${MODEL:-other}" $FLAGS "$@"',
        ': "${B:=32}"\nARGS=(\n  org/model # ours\n)\nARGS+=(--block-size "$B")\nexec vllm serve "${ARGS[@]}"',
        f"#!/bin/bash\nset -euo pipefail\nexport A=1\nunset A\n{PLAIN} &\nuntil curl localhost; do sleep 1; done",
        f"({PLAIN}) &",
    ],
)
def test_what_surrounds_a_command_changes_nothing(text):
    assert read_command(text).command.shell() == PLAIN


@pytest.mark.parametrize(
    ("text", "command"),
    [
        (f"export A=0\nexport B=0,1\n{PLAIN} \\\n  -tp 2", f"A=0 B=0,1 {PLAIN} -tp 2"),
        (f"A=1\nexport A; LOCAL=2; env -u X B='x y' {PLAIN}", f"A=1 B='x y' {PLAIN}"),
        (f"A=1 \\\nB=$A-2 C=~/c:$PATH D= {PLAIN}", f"A=1 B=1-2 C=/home/me/c:/bin D='' {PLAIN}"),
        (f"export LD_LIBRARY_PATH=/cuda:$LD_LIBRARY_PATH\n{PLAIN}", f"LD_LIBRARY_PATH=/cuda: {PLAIN}"),
        ("vllm serve $MODEL --tensor-parallel-size ${TP}", "vllm serve org/model --tensor-parallel-size 2"),
        (
            "vllm serve ~/m --tensor-parallel 2 --a_b.c_d=e_f",
            "vllm serve /home/me/m --tensor-parallel-size 2 --a-b.c_d=e_f",
        ),
        (
            'vllm serve m --a "{\\"n\\": $TP, \\"m\\": \\"$MODEL $TP\\"}"',
            """vllm serve m --a '{"n": 2, "m": "org/model 2"}'""",
        ),
        (
            'vllm serve m -cc {"a":"b","c":[1,2]} --b \'$TP #\' --c ""',
            """vllm serve m -cc '{"a":"b","c":[1,2]}' --b '$TP #' --c ''""",
        ),
        ('vllm serve m --a \'{\n "b": 1\n}\' --c "x\ny"', "vllm serve m --a '{\n \"b\": 1\n}' --c 'x\ny'"),
        ("vllm serve --enforce-eager m --a.b+ 1 --a.b+ 2", "vllm serve m --enforce-eager --a.b+ 1 --a.b+ 2"),
        ("vllm serve --config config.yaml --block-size 32", f"{FROM_CONFIG} --trust-remote-code --block-size 32"),
        (
            "vllm serve m -tp 4 --config=config.yaml --no-trust-remote-code",
            "vllm serve m --kv-cache-dtype fp8 --block-size 64 -tp 4 --no-trust-remote-code",
        ),
    ],
)
def test_variables_quotes_and_flags_are_read_as_the_shell_and_vllm_read_them(text, command):
    assert read_command(text).command.shell() == command


@pytest.mark.parametrize(
    "text",
    [
        f'docker run --rm --gpus all --ipc=host -p 1:1 -v $CACHE:/c \\\n -e A=0 --env "B=x" vllm/img --model {ARGS}',
        f"sudo podman run -dit -p8000:8000 -eA=0 --env=B=x --env 'HF_TOKEN=<secret>' -e C vllm/img {ARGS}",
        f"export B=x C=1; docker container run -e A=0 -e B -e HF_TOKEN=$HF_TOKEN vllm/img serve {ARGS}",
        f"docker run --env-file my.env --entrypoint vllm vllm/img serve {ARGS}",
        f"docker run -e A=0 --entrypoint /bin/bash vllm/img -c 'pip install x && B=x /opt/bin/{PLAIN}'",
        f"docker run -e A=0 -e B=x --entrypoint= vllm/img python3 -m vllm.entrypoints.openai.api_server --model {ARGS}",
        f"docker run -d redis\ndocker exec -it -e A=0 vllm/img env B=x {PLAIN}",
    ],
)
def test_a_container_gives_its_variables_and_a_note(text, tmp_path):
    (tmp_path / "my.env").write_bytes(b"\xef\xbb\xbf# ours\r\nA=0\r\n\r\nB=x\r\n")
    pasted = read_command(text)
    assert (pasted.command.shell(), pasted.command.python) == (f"A=0 B=x {PLAIN}", None)
    assert "The installed vLLM runs, not the one in vllm/img." in pasted.notes
    assert "HF_TOKEN" not in os.environ


def test_a_path_in_a_container_becomes_the_hosts(tmp_path):
    text = f"docker run -v ~/models:/m:ro --mount type=bind,src={tmp_path},dst=/c vllm/img /m/a --config /c/config.yaml"
    command = read_command(text).command
    assert (command.model, "fp8" in command.args) == ("/home/me/models/a", True)


def test_a_config_file_has_switches_lists_and_mappings(tmp_path):
    lines = ["enable-prefix-caching: false", "headless: false", "sizes: [1, 2]", "compilation-config:", "  mode: 0"]
    (tmp_path / "config.yaml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    arguments = read_command("vllm serve m --config config.yaml").command.args
    assert arguments == ("--no-enable-prefix-caching", "--sizes", "1", "2", "--compilation-config", '{"mode": 0}')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vllm serve $NAME", r"\$NAME is not set"),
        ('vllm serve m -tp "${GPUS}"', r"\$GPUS is not set"),
        ("export A=$B; vllm serve m", r"\$B is not set"),
        ("vllm serve m -tp $(touch ran)", "never run"),
        ("vllm serve ${MODEL##*/}", "not worked out"),
        ("vllm serve m --seed <number> --block-size 32", "<number> is a placeholder"),
        ("vllm serve m \\\n # --seed 1 \\\n --block-size 32", "line 3 begins with a flag"),
        (f"{PLAIN}\n{PLAIN} --seed 1", "lines 1 and 2"),
        ("for b in 16 32; do vllm serve m --block-size $b; done", "a loop"),
        (f"[ -z $X ] && export A=1\n{PLAIN}", "a condition"),
        (f"echo {PLAIN}", "not a `vllm serve` command"),
        ("vllm serve m --config absent.yaml", "absent.yaml"),
        ("vllm serve m --config", "needs the name"),
        ("HF_TOKEN=hush-hush-hush; export HF_TOKEN; vllm serve m --note $HF_TOKEN", "--note holds a secret"),
        ("(" * 500 + PLAIN + ")" * 500, "limit"),
        ("A=aaaaaaaa;" + "A=$A$A;" * 40 + PLAIN, "limit"),
        ("x" * 70_000, "limit"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_known_is_refused_with_its_cause(text, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        read_command(text)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("vllm serve org/model --config config.yaml", f"{FROM_CONFIG} --trust-remote-code"),
        (
            "vllm serve m -dp 8 --enable_expert_parallel --cpu-offload-gb 20 --hf-overrides.a 1 --block-size 32",
            "vllm serve m -dp 8 --enable-expert-parallel --cpu-offload-gb 20 --hf-overrides.a 1",
        ),
    ],
)
def test_a_reference_keeps_what_the_model_needs_to_fit(text, reference, monkeypatch):
    monkeypatch.setattr(settings, "gpus", lambda: ["one"])
    suspect = settings.on_this_machine(read_command(text).command)
    base = settings.keeping(suspect, settings.ESSENTIAL)
    assert (base.shell(), settings.Commands(suspect, base).settings) == (reference, [["--block-size"]])


def test_a_tracer_fits_without_it_so_that_can_be_reduced_too(monkeypatch):
    monkeypatch.setattr(settings, "gpus", lambda: ["one"])
    tracer = source_of_command(read_command("vllm serve --config config.yaml").command).tracer
    assert tracer.commands.settings == [["--tensor-parallel-size"], ["--kv-cache-dtype"], ["--block-size"]]


@pytest.mark.parametrize(
    ("line", "variable", "value"),
    [
        ("vllm serve m --hf-token hush", "HF_TOKEN", "hush"),
        ("vllm serve m --hf_token=hush", "HF_TOKEN", "hush"),
        ("vllm serve m --hf-token", "HF_TOKEN", "mine"),
        ("STORE_PASSWORD=hush vllm serve m --api-key hush hush2", "STORE_PASSWORD", "hush"),
        ("STORE_URL=redis://:hush@127.0.0.1 vllm serve m", "STORE_URL", "redis://:hush@127.0.0.1"),
    ],
)
def test_a_secret_leaves_the_command_and_is_exported(monkeypatch, line, variable, value):
    monkeypatch.setenv(variable, "mine")
    assert (read_command(line).command.shell(), os.environ[variable]) == ("vllm serve m", value)


@pytest.mark.parametrize(
    "words",
    [
        """m --kv-transfer-config '{"extra": {"secret_key": "hush"}}'""",
        """m --kv-transfer-config '{"url": "redis://me:hush@127.0.0.1"}'""",
        "m --kv-transfer-config.extra.password hush",
        "https://me:hush@127.0.0.1/m",
    ],
)
def test_a_secret_that_only_the_command_can_hold_is_refused(words):
    with pytest.raises(UsageError, match="the bundle would show") as refusal:
        read_command(f"vllm serve {words}")
    assert "hush" not in str(refusal.value)


def test_a_token_of_the_model_is_no_secret():
    assert (
        read_command("""vllm serve m --hf-overrides '{"pad_token": "x"}' --max-num-batched-tokens 8""").command.args[3]
        == "8"
    )


@pytest.mark.parametrize("line", ["", "ls", "vllm serve", "vllm serve 'm"])
def test_anything_else_is_refused(line):
    with pytest.raises(UsageError, match="the form is"):
        read_command(line)

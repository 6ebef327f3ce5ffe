import pytest

from harness.client.keys import KEY_VARIABLES, api_key_for

LOCAL = "http://127.0.0.1:8000"
COLLEAGUE = "http://colleague.invalid:8000"


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in (*KEY_VARIABLES.values(), "OPENAI_API_KEY", "OPENAI_BASE_URL", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def test_openais_key_goes_only_to_openais_base_url(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    assert api_key_for("https://api.openai.com:443/v1") == "mine"
    for url in (LOCAL, COLLEAGUE, "http://api.openai.com", "https://api.openai.com.invalid", "http://["):
        assert api_key_for(url) is None
    monkeypatch.setenv("OPENAI_BASE_URL", COLLEAGUE + "/v1")
    assert api_key_for(COLLEAGUE, "against") == "mine"
    assert api_key_for("http://colleague.invalid:8001") is None
    assert api_key_for("https://api.openai.com") is None


@pytest.mark.parametrize("role", KEY_VARIABLES)
def test_a_roles_key_goes_to_no_other_role(monkeypatch, role):
    monkeypatch.setenv(KEY_VARIABLES[role], "mine\r\n")
    keys = {other: api_key_for(COLLEAGUE, other) for other in KEY_VARIABLES}
    assert keys == dict.fromkeys(KEY_VARIABLES) | {role: "mine"}


def test_vllms_key_goes_only_to_a_local_server_under_test(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "mine")
    assert api_key_for(LOCAL) == "mine"
    assert api_key_for(LOCAL, "against") is None
    assert api_key_for(COLLEAGUE) is None

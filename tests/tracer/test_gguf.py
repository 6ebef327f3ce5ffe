"""What llama.cpp is given. test_llama_cpp.py serves it."""

import json

import gguf
import pytest

from harness.tracer.folder import read_folder
from harness.tracer.model.checkpoint import token_name
from tests.tracer.test_url import CONFIG


@pytest.fixture
def write(cli, tmp_path):
    def run(*flags, **keys):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | keys))
        return cli("tracer", tmp_path / "config.json", "--out", tmp_path / "out", *flags)

    return run


@pytest.mark.long
def test_the_converter_reads_the_tokenizer_and_each_word_is_one_token(write, tmp_path):
    code, output, _ = write("--gguf")
    folder = tmp_path / "out"
    assert code == 0 and "llama-server" in output
    assert len(gguf.GGUFReader(folder / "tracer.gguf").tensors) == 4 + 4 * 9

    words = [token_name(read_folder(folder).spec.tag, token) for token in range(2048)]
    vocabulary = gguf.LlamaHfVocab(folder)
    assert [text.decode() for text, _, _ in vocabulary.all_tokens()] == words
    tokenizer = vocabulary.tokenizer
    assert tokenizer.encode(" ".join([*words, "Hello"])) == [*range(2048), 0]
    assert tokenizer.decode([7, 70]) == f"{words[7]} {words[70]}"

    write("--dtype", "float16")
    assert not (folder / "tracer.gguf").exists()


def test_a_cache_that_llama_cpp_lacks_is_refused_before_anything_is_written(write, tmp_path):
    code, _, error = write("--gguf", "--kv-cache-dtype", "fp8")
    assert code == 2 and "fp8" in error
    assert not (tmp_path / "out").exists()

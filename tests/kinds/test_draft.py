"""The draft model's oracle against transformers, and the check of drafts against a scheduler that is made up."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from harness.core.serve_command import ServeCommand, json_flag, settings_of
from harness.core.trace import Trace, TracerRequest
from harness.engine import tracer_model
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import ModelLayers
from harness.kinds.tokens import BANK_SIZE, BANKS, VOCABULARY_SIZE
from harness.tracer import conditions as c
from harness.tracer.drafts import DraftCheck
from harness.tracer.limits import Limits
from harness.tracer.model.checkpoint import write_checkpoint
from harness.tracer.model.draft import Drafter
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec
from harness.tracer.prefixes import CachedPrefixes
from harness.tracer.schedule import Piece
from harness.verdict.tracer import judge_trace

FULL = AttentionLayer(4, 2, 32, 32)
WINDOWED = AttentionLayer(4, 2, 32, 32, window=20)
PROMPT = tuple(np.random.RandomState(0).randint(0, VOCABULARY_SIZE, 40).tolist())


def drafter_of(method, layers=(FULL, FULL)):
    tracer = Tracer(TracerSpec(layers, draft=method))
    return Drafter(tracer, tracer.draft)


def best(exact):
    return int(exact.banks[-1] * BANK_SIZE + exact.logits[-1].argmax())


def drafted(drafter, sequence, count=3):
    drafts = []
    for _ in range(count):
        (exact,) = drafter.exact(np.array(sequence), [(len(sequence), [*drafts, 0])])
        drafts.append(best(exact))
    return drafts


def eagle_in_transformers(folder, tokens, drafts):
    """Feeds a Llama layer the target's hidden states, and then its own."""
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    config = AutoConfig.from_pretrained(folder / "draft")
    head = AutoModelForCausalLM.from_config(config, dtype=torch.float32).model
    weights = load_file(folder / "draft" / "model.safetensors")
    head.load_state_dict(weights, strict=False)
    head.layers[0].input_layernorm = head.norm = torch.nn.Identity()
    states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
    for count in range(len(drafts)):
        embedded = target.model.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
        output = head(inputs_embeds=torch.cat([embedded, states], -1) @ weights["fc.weight"].T).last_hidden_state
        states = torch.cat([states, output[:, -1:]], 1)
    return target.lm_head(output[0, -len(drafts) :])


def draft_model_in_transformers(folder, tokens, drafts):
    model = AutoModelForCausalLM.from_pretrained(folder / "draft", dtype=torch.float32)
    return model(torch.tensor([tokens + drafts[:-1]])).logits[0, -len(drafts) :]


@pytest.mark.parametrize(
    ("method", "layers", "reference"),
    [
        ("eagle", (FULL, FULL), eagle_in_transformers),
        ("eagle", (WINDOWED, FULL), eagle_in_transformers),
        ("draft_model", (FULL, FULL), draft_model_in_transformers),
    ],
)
def test_transformers_gives_the_drafts_logits(method, layers, reference, tmp_path):
    drafter = drafter_of(method, layers)
    write_checkpoint(drafter.tracer, tmp_path)
    drafts = drafted(drafter, PROMPT)
    with torch.no_grad():
        logits = reference(tmp_path, list(PROMPT), drafts).numpy()
    (exact,) = drafter.exact(np.array(PROMPT), [(len(PROMPT), drafts)])
    bank = logits.reshape(-1, BANKS, BANK_SIZE)[np.arange(len(drafts)), exact.banks]
    assert logits.argmax(axis=1).tolist() == drafts
    assert (np.abs(bank - bank[:, :1] - exact.logits) / exact.scales).max() < 0.1 * drafter.tracer.bound


@pytest.mark.parametrize(
    "spec",
    [
        TracerSpec((WINDOWED, WINDOWED), draft="eagle"),
        TracerSpec((WINDOWED, FULL), draft="mtp"),
        TracerSpec((FULL, FULL), kv_cache_dtype="fp8_e5m2", draft="eagle"),
        TracerSpec((FULL, FULL), draft="medusa"),
    ],
)
def test_a_draft_that_the_oracle_does_not_cover_is_not_made(spec):
    assert Tracer(spec).draft is None


@pytest.mark.parametrize(
    ("options", "flags", "method", "lacking"),
    [
        ({"method": "eagle3"}, (), "eagle3", ()),
        ({"method": "deepseek_mtp"}, (), "mtp", ()),
        ({"method": "eagle", "model": "org/head"}, (), "eagle", ("the named draft model's own shape",)),
        ({"method": "eagle", "parallel_drafting": True}, (), None, ("the draft model",)),
        ({"method": "eagle"}, ("--pipeline-parallel-size", "2"), None, ("the draft model",)),
    ],
)
def test_the_tracer_brings_its_own_draft_model_or_names_it_as_missing(monkeypatch, options, flags, method, lacking):
    monkeypatch.setattr(tracer_model, "layers_of", lambda *_: ModelLayers((FULL, FULL)))
    engine = tracer_model.tracer_engine(
        ServeCommand("org/model", ("--speculative-config", json.dumps(options), *flags))
    )
    assert (engine.spec.draft, engine.spec.not_mirrored) == (method, lacking)
    served = json_flag(settings_of(engine.command), "--speculative-config")
    assert served == (options | {"model": f"{engine.command.model}/draft"} if method else {})


def speculate(drafter, cached=PROMPT, most_accepted=3, hit=0):
    """Returns the answer and the steps of an engine whose draft model has cached `cached` for the prompt."""
    sequence = list(PROMPT)

    def sample():
        sequence.append(best(drafter.tracer.exact(np.array(sequence), np.array([len(sequence) - 1]))))

    sample()
    pieces = [Piece(hit, len(PROMPT), frozenset([c.AFTER_HIT if hit else c.FIRST_CHUNK]), 1, (), 1)]
    for _ in range(40):
        start = len(sequence) - 1
        drafts = drafted(drafter, [*cached, *sequence[len(PROMPT) :]])
        sample()
        for draft in drafts[:most_accepted]:
            if draft != sequence[-1]:
                break
            sample()
        end = len(sequence) - 1
        pieces.append(Piece(start, end, frozenset([c.DECODE]), 1, (), end - start, tuple(drafts)))
    return tuple(sequence[len(PROMPT) :]), pieces


def checked(drafter, answer, pieces, earlier=()):
    prefixes = CachedPrefixes(512)
    for prompt in earlier:
        prefixes.add(TracerRequest(prompt, 1), (), 0)
    request = TracerRequest(PROMPT, len(answer))
    prefixes.add(request, answer, 0)
    check = DraftCheck(drafter, Limits(512, block_tokens=(16,)), prefixes)
    check.add(request, answer, pieces)
    return check.summary()


def with_another_token(place):
    return (*PROMPT[:place], 7, *PROMPT[place + 1 :])


@pytest.mark.parametrize("method", ["eagle", "eagle3", "mtp", "draft_model"])
def test_right_drafts_pass_and_one_wrong_token_in_their_cache_does_not(method):
    drafter = drafter_of(method)
    answer, pieces = speculate(drafter)
    assert {1, 2, 3} <= {piece.sampled for piece in pieces}
    drafts = checked(drafter, answer, pieces)
    assert (drafts.checked, drafts.wrong) == (120, 0)

    same_answer, pieces = speculate(drafter, with_another_token(16))
    assert same_answer[:40] == answer[:40]
    drafts = checked(drafter, same_answer, pieces)
    verdict = judge_trace(Trace("", 0, 1.0, complete=True, drafts=drafts))
    assert verdict.status == "regression" and "draft model" in verdict.reason


def test_a_right_draft_that_is_rejected_is_wrong():
    drafter = drafter_of("eagle")
    drafts = checked(drafter, *speculate(drafter, most_accepted=1))
    assert drafts.wrong and c.MISCOUNTED in drafts.conditions


@pytest.mark.parametrize(
    ("earlier", "is_judged"), [([with_another_token(16)], True), ([with_another_token(16), PROMPT], False)]
)
def test_a_block_may_end_in_another_token_only_if_the_next_block_was_cached(earlier, is_judged):
    drafter = drafter_of("eagle")
    drafts = checked(drafter, *speculate(drafter, with_another_token(16), hit=16), earlier)
    assert (bool(drafts.checked), bool(drafts.wrong)) == (is_judged, is_judged)

import pytest


@pytest.mark.pd_fleet(model="HuggingFaceTB/SmolLM2-135M-Instruct")
def test_decode_comes_back(pd_fleet):
    before = pd_fleet.generate("The capital of France is")
    pd_fleet.kill("decode-0")
    pd_fleet.restart("decode-0")
    after = pd_fleet.generate("The capital of France is")
    assert after.logprobs == pytest.approx(before.logprobs, abs=1e-3)

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.patched_host import on_patched_host


def finds_eagles_logits_processor():
    """The drafter asks the inner model for it. Only the loading of weights is left out."""
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.spec_decode import llm_base_proposer as module

    get_ascend_config().enable_reduce_sample = True
    eagle = SimpleNamespace(model=SimpleNamespace(), logits_processor=object())
    drafter = mock.MagicMock(parallel_drafting=False, num_speculative_tokens=1)
    drafter._get_model.return_value = eagle
    layers = mock.Mock(side_effect=[{}, {"draft": mock.MagicMock()}, {}, mock.MagicMock()])
    with mock.patch.multiple(module, get_pp_group=mock.Mock(), get_layers_from_vllm_config=layers):
        module.AscendSpecDecodeBaseProposer.load_model(drafter, object())
    return getattr(eagle.model, "logits_processor", None) is eagle.logits_processor


@pytest.mark.vllm_ascend("==0.23.*")
def test_eagle_can_gather_its_logits():
    assert not on_patched_host("910b", finds_eagles_logits_processor, without=["v1_reduce_sample"])
    assert on_patched_host("910b", finds_eagles_logits_processor)

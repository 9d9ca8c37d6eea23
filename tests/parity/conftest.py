import pytest
import torch

torch.set_num_threads(1)  # the tensors are tiny


@pytest.fixture(params=[False, True], ids=["discrete", "continuous"])
def continuous(request):
    return request.param

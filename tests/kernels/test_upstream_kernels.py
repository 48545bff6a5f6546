"""Our CUDA kernels against upstream's, at the sizes of the benchmarks."""

import os
from pathlib import Path

import pytest
import torch

from cases import EXACT_OPERATORS, FLOAT_DTYPES, assert_accurate
from peer_kernels import Peers
from workloads import HEADLINE, WIDE

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def peers():
    if "DEFORMKIT_PEERS" not in os.environ:
        pytest.skip("needs DEFORMKIT_PEERS, the folder of upstream's compiled kernels")
    return Peers(Path(os.environ["DEFORMKIT_PEERS"]))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("workload", HEADLINE + WIDE, ids=lambda workload: workload.name)
def test_agrees_with_upstream(workload, dtype, peers):
    torch.manual_seed(0)
    inputs = workload.inputs(dtype)
    # Upstream runs in fp32 on the same rounded inputs: its own half kernels are far outside our bounds.
    widened = [tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs]
    # Each peer's first launch shape has one query in a block, with which DCNv4's kernels are right at any batch.
    oracles = {peer.name: peer for peer in reversed(peers.of(workload, widened)) if peer.name != "deformops"}
    if not oracles:
        pytest.skip("upstream's kernel does not take this many channels in a group")
    output = workload.call(*inputs)
    for name, oracle in oracles.items():
        expected = oracle.call(*oracle.prepare(*widened)).view(output.shape)
        assert_accurate(output, expected, dtype, workload.op_type in EXACT_OPERATORS, name)
